import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision.models.feature_extraction import create_feature_extractor

from densenet import DenseBlock, DenseNet
from dropout import ARMS
from harness import models
from study import bench


def composite_function(layer, x):
    for norm, conv in zip(layer[::3], layer[2::3], strict=True):
        x = F.batch_norm(x, None, None, norm.weight, norm.bias, training=True)
        x = F.conv2d(F.relu(x), conv.weight, padding="same")
    return x


@given(st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_a_specialized_block_is_the_papers_equation(n, k, bottleneck):
    block = DenseBlock(5, n, k, bottleneck, ARMS["specialized"]).double()
    X = [torch.randn(3, 5, 4, 4, dtype=torch.float64)]
    torch.manual_seed(1)
    ours = block(X[0])
    torch.manual_seed(1)
    for j in range(1, n + 2):
        draws = torch.rand(3, 5 + (j - 1) * k, 1, 1).split([x.shape[1] for x in X], 1)
        p = [1 - 0.5 * (j - 1 - i) / n for i in range(j)]
        masked = torch.cat([(draws[i] < p[i]) * X[i] / p[i] for i in range(j)], 1)
        if j <= n:
            X.append(composite_function(block.layers[j - 1], masked))
    torch.testing.assert_close(ours, masked, atol=1e-5, rtol=1e-5)  # 1 / p is an fp32 number


@given(st.integers(1, 4), st.booleans())
def test_a_standard_block_is_the_papers_equation(n, bottleneck):
    block = DenseBlock(5, n, 2, bottleneck, ARMS["standard"]).double()
    x = torch.randn(3, 5, 4, 4, dtype=torch.float64)
    torch.manual_seed(1)
    ours = block(x)
    torch.manual_seed(1)
    for layer in block.layers:
        x = torch.cat([x, (torch.rand(3, 2, 4, 4) < 0.5) * composite_function(layer, x) / 0.5], 1)
    torch.testing.assert_close(ours, x)


@pytest.mark.parametrize("depth", [10, 22, 100])
def test_logits_and_gradients_equal_torchvisions(depth):
    model = DenseNet(depth, dropout="none")
    for parameter in model.parameters():  # so that a mixed-up BatchNorm would show
        parameter.data += 0.05 * torch.randn_like(parameter)
    assert bench.disagreement(model, bench.torchvision_peer(model)) < 1e-9


@pytest.mark.parametrize(
    "name, counts",
    {
        "densenet-40": (1_019_722, 1_060_132),
        "densenet-bc-76": (486_730, 510_040),
        "densenet-bc-100": (769_162, 800_032),
        "densenet-bc-148": (1_514_890, 1_560_880),
        "resnet-110": (1_727_962, 1_733_812),
        "resnet-164": (1_703_258, 1_726_388),
    }.items(),
)
def test_parameter_counts_are_exact_and_equal_in_all_arms(name, counts):
    for arm in ARMS if "dense" in name else ("none", "specialized"):
        for classes, count in zip((10, 100), counts, strict=True):
            model = models.build(name, 12, ARMS[arm], classes, [3, 8, 8])
            assert sum(p.numel() for p in model.parameters()) == count


def test_evaluation_is_the_same_in_all_arms_and_training_is_not():
    none, x = DenseNet(16, dropout="none"), torch.randn(4, 3, 8, 8)
    for arm in "standard", "specialized":
        model = DenseNet(16, dropout=arm)
        model.load_state_dict(none.state_dict())
        assert torch.equal(model.eval()(x), none.eval()(x))
        assert not torch.allclose(model.train()(x), none.train()(x))


def test_weights_start_as_in_the_original_densenet():
    for module in DenseNet(40).modules():
        if isinstance(module, nn.Conv2d):
            std = math.sqrt(2 / (module.out_channels * math.prod(module.kernel_size)))
            standard_error = 1 / math.sqrt(2 * module.weight.numel())
            assert abs(module.weight.std().item() / std - 1) < 6 * standard_error
        elif isinstance(module, nn.BatchNorm2d):
            assert (module.weight == 1).all() and not module.bias.any()
        elif isinstance(module, nn.Linear):
            assert not module.bias.any()


@pytest.mark.parametrize(
    "depth, bottleneck, nearest",
    [(147, True, "142 or 148"), (41, False, "40 or 43"), (4, True, "10")],
)
def test_an_impossible_depth_is_refused_with_the_nearest_valid_ones(depth, bottleneck, nearest):
    with pytest.raises(ValueError, match=nearest):
        DenseNet(depth, bottleneck=bottleneck)


def seeded(model, x):
    torch.manual_seed(1)
    return model(x)


@pytest.mark.parametrize("name", ["densenet-bc-10", "alexnet"])
def test_models_behave_as_pytorch_users_expect(name):
    model, x = models.build(name, 12, ARMS["specialized"], 10, [3, 8, 8]), torch.randn(4, 3, 8, 8)
    expected = seeded(model, x)
    assert not torch.equal(model(x), expected), "the masks are on"
    for twin in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        torch.compile(model, fullgraph=True, backend="eager"),
        torch.export.export(model, (x,)).module(),
    ):
        torch.testing.assert_close(seeded(twin, x), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert model(x).dtype == torch.bfloat16
    for dtype in torch.float64, torch.bfloat16:
        assert model.to(dtype)(x.to(dtype)).dtype == dtype
    assert model.to("meta")(x.to("meta", dtype)).shape == (4, 10)
    assert "SourceDropout(channel, survival=0.5.." in repr(model)


def test_torchvisions_feature_extraction_works():
    model, x = DenseNet(10), torch.randn(2, 3, 8, 8)
    extractor = create_feature_extractor(model, {"exits.2": "logits"})
    assert torch.equal(seeded(extractor, x)["logits"], seeded(model, x))
