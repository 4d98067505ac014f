import copy
import pickle
import sys

import pytest
import timm
import torch
import torchvision
from conftest import assert_rate
from torch import nn

import dropout
from densenet import DenseNet
from dropout import ARMS, Scheme, SourceDropout, add_pre_dropout, add_specialized_dropout
from harness import models
from harness.convnets import CONVNETS, BasicUnit, BottleneckUnit
from study import bench

X = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def survivals(model):
    return [m.survival[0].item() for m in model.modules() if isinstance(m, SourceDropout)]


@pytest.mark.parametrize(
    "name, sites, depth",
    [("alexnet", 4, 8), ("vgg-16", 12, 16), ("resnet-110", 54, 110), ("resnet-164", 54, 164)],
)
def test_pre_dropout_changes_training_but_not_the_state_dict_or_evaluation(name, sites, depth):
    plain, names = CONVNETS[name]()
    weighted = [n for n, m in plain.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    assert len([n for n in weighted if "shortcut" not in n]) == depth
    model = add_pre_dropout(copy.deepcopy(plain), names, X)
    assert all(module.training for module in model.modules())
    assert sorted(survivals(model)) == pytest.approx(torch.linspace(0.5, 1, sites).tolist())
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert torch.equal(model.eval()(X), plain.eval()(X))
    assert not torch.allclose(model.train()(X), plain.train()(X))


def test_sites_are_ranked_by_size_and_ties_by_their_place_in_the_forward_pass():
    model = nn.Sequential(*(nn.Conv2d(a, b, 1) for a, b in [(3, 2), (2, 9), (9, 2), (2, 1)]))
    assert survivals(add_pre_dropout(model, ["3", "2", "1"], X)) == [0.75, 1, 0.5]


@pytest.mark.parametrize("name", ["resnet-110", "resnet-164"])
def test_the_resnets_mask_each_branch_and_never_a_shortcut(name):
    plain = models.build(name, 12, None, 10, [3, 32, 32])
    model = models.build(name, 12, ARMS["specialized"], 10, [3, 32, 32])
    units = [unit for unit in plain if isinstance(unit, BasicUnit | BottleneckUnit)]
    for unit in units:  # with the branches silenced, only the shortcuts reach the output
        nn.init.zeros_(unit.branch[-1].weight)
    model.load_state_dict(plain.state_dict())
    assert torch.equal(model(X), plain(X))
    branches = [unit.branch for unit in model if isinstance(unit, BasicUnit | BottleneckUnit)]
    assert [len(survivals(branch)) for branch in branches] == [1] * 54


def what_a_layer_reads(model, site, x):
    seen = []
    model.get_submodule(site).register_forward_hook(lambda _, inputs, __: seen.append(inputs[0]))
    model(x)
    return seen[0]


def vit():
    return torchvision.models.VisionTransformer(32, 8, 1, 2, hidden_dim=96, mlp_dim=16)


def convnext():
    blocks = [torchvision.models.convnext.CNBlockConfig(96, None, 2)]
    return torchvision.models.ConvNeXt(blocks)


@pytest.mark.parametrize(
    "make, site, side",
    [
        (vit, "encoder.layers.encoder_layer_0.mlp.0", 32),
        (convnext, "features.1.0.block.3", 16),  # a Linear, at another resolution
        (convnext, "features.1.0.block.2", 16),  # a LayerNorm
    ],
)
def test_masks_cover_channels_and_not_tokens_or_rows(make, site, side):
    model = add_pre_dropout(make(), [site], X)
    read = what_a_layer_reads(model, site, torch.randn(64, 3, side, side))
    kept = read.flatten(1, -2) != 0  # (samples, places, channels)
    assert kept.shape[2] == 96 and (kept == kept[:, :1]).all()
    assert_rate(kept[:, 0], 0.5)


def test_a_site_whose_axes_cannot_be_known_is_refused():
    with pytest.raises(ValueError, match="which axis 'classifier.0', a LayerNorm2d"):
        add_pre_dropout(convnext(), ["classifier.0"], X)
    tokens_first = nn.Sequential(nn.Flatten(0, 1), nn.Linear(32, 4))
    with pytest.raises(ValueError, match="batch first"):
        add_pre_dropout(tokens_first, ["1"], X)


@pytest.mark.parametrize("min_survival", [0.5, 0.8])
@pytest.mark.parametrize("memory_efficient", [False, True])
@pytest.mark.parametrize("library", ["torchvision", "timm"])
def test_their_densenet_with_the_method_equals_ours(library, memory_efficient, min_survival):
    model = DenseNet(22, dropout=Scheme(min_survival=min_survival))
    theirs = bench.torchvision_peer(model)
    if library == "timm":
        weights = theirs.state_dict()
        theirs = timm.models.DenseNet(12, (3, 3, 3), 10, memory_efficient=memory_efficient)
        theirs.features.conv0 = nn.Conv2d(3, 24, 3, padding=1, bias=False)
        del theirs.features[1:3]  # the rest of the ImageNet stem
        tensors = zip(theirs.state_dict(), weights.values(), strict=True)
        theirs.load_state_dict(dict(tensors))
    for module in theirs.modules():
        module.memory_efficient = memory_efficient
    assert bench.disagreement(model, theirs) > 1e-3, "ours has its masks on"
    add_specialized_dropout(theirs, min_survival)
    assert bench.disagreement(model, theirs) < 1e-5  # 1 / survival is an fp32 number


@pytest.mark.parametrize(
    "make", [torchvision.models.densenet121, lambda: timm.create_model("densenetblur121d")]
)
def test_the_method_leaves_their_state_dict_and_evaluation_as_they_were(make):
    plain = make().eval()
    model = add_specialized_dropout(copy.deepcopy(plain))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert torch.equal(model(X), plain(X)) and len(survivals(model)) == 58 + 4
    twin = pickle.loads(pickle.dumps(model)).train()
    assert not torch.allclose(twin(X), twin(X))
    with pytest.raises(ValueError, match="already"):
        add_specialized_dropout(model)


def test_each_function_points_to_the_other_where_that_is_the_right_one():
    with pytest.raises(ValueError, match="add_specialized_dropout"):
        add_pre_dropout(torchvision.models.densenet121(), ["features.conv0"], X)
    with pytest.raises(ValueError, match="dropout='specialized'"):
        add_pre_dropout(DenseNet(10, dropout="none"), ["stem"], X)
    with pytest.raises(ValueError, match="add_pre_dropout"):
        add_specialized_dropout(torchvision.models.resnet18())


@pytest.mark.parametrize(
    "site, cause",
    [("layer9", "no layer is named"), ("layer1", "which axis"), ("layer1.0.relu", "exactly once")],
)
def test_a_wrong_site_is_named_and_leaves_the_model_as_it_was(site, cause):
    model = torchvision.models.resnet18()
    with pytest.raises(ValueError, match=cause) as error:
        add_pre_dropout(model, ["layer2.0.conv1", site], X)
    assert site in str(error.value) and not survivals(model)


def test_a_network_with_an_output_dropout_of_its_own_is_not_taken_for_a_densenet():
    model = nn.Sequential(nn.Conv2d(3, 3, 1))
    model.output_dropout = nn.Dropout()
    assert survivals(add_pre_dropout(model, ["0"], X)) == [0.5]


def test_a_filter_that_matches_no_site_is_refused():
    with pytest.raises(ValueError, match="empty"):
        add_pre_dropout(nn.Conv2d(3, 3, 1), [], X)


def test_adding_it_twice_is_refused():
    model = add_pre_dropout(nn.Sequential(nn.Conv2d(3, 3, 1)).eval(), ["0"], X)
    assert torch.equal(model(X), model(X)), "a model in evaluation mode stays in it"
    with pytest.raises(ValueError, match="already"):
        add_pre_dropout(model, ["0"], X)


def masks_drawn(model, monkeypatch):
    calls, draw = [], dropout.draw_mask
    with monkeypatch.context() as patch:
        patch.setattr(dropout, "draw_mask", lambda *args: calls.append(1) or draw(*args))
        model(X)
    return len(calls)


def set_batchnorms(model, training=False):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train(training)
    return model


def small_densenet(**options):
    return add_specialized_dropout(torchvision.models.DenseNet(4, (2, 2), 8, **options))


def masked_batchnorms():
    model = torchvision.models.resnet18()
    sites = [name for name, _ in model.named_modules() if name.endswith("0.bn1")]
    return add_pre_dropout(model, [*sites, "bn1", "fc"], X)


@pytest.mark.parametrize(
    "step",
    [
        set_batchnorms,
        nn.SyncBatchNorm.convert_sync_batchnorm,
        timm.layers.convert_sync_batchnorm,
        timm.layers.freeze_batch_norm_2d,
    ],
)
@pytest.mark.parametrize(
    "make",
    [
        small_densenet,
        lambda: small_densenet(memory_efficient=True),
        lambda: add_specialized_dropout(timm.models.DenseNet(4, (2, 2))),
        masked_batchnorms,
    ],
)
def test_every_mask_outlives_the_usual_steps_of_fine_tuning(monkeypatch, make, step):
    model = step(make())
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model, model:
        assert masks_drawn(twin, monkeypatch) == 6
    assert masks_drawn(model.eval(), monkeypatch) == 0
    assert masks_drawn(set_batchnorms(model, training=True), monkeypatch) == 0


@pytest.mark.parametrize("replaced", [False, True])
@pytest.mark.parametrize(
    "convert",
    [
        lambda model: torch.export.export(model, (X,)).module(),
        lambda model: torch.compile(model, backend="eager"),
    ],
    ids=["export", "compile"],
)
def test_an_exported_or_compiled_network_draws_the_same_masks(convert, replaced):
    model = small_densenet()
    if replaced:
        timm.layers.freeze_batch_norm_2d(model)
    twin, logits = copy.deepcopy(model), []
    converted = convert(model)
    for network in twin, converted, converted, model:
        torch.manual_seed(1)
        logits.append(network(X))
    torch.testing.assert_close(logits[1:], logits[:1] * 3)
    assert not torch.allclose(converted(X), logits[0])


def test_the_masks_go_on_under_distributed_data_parallel(monkeypatch, tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        frozen = timm.layers.freeze_batch_norm_2d(small_densenet())
        model = nn.parallel.DistributedDataParallel(frozen)
        for _ in range(2):
            model(X).sum().backward()
        assert masks_drawn(model, monkeypatch) == 6
    finally:
        torch.distributed.destroy_process_group()


def test_a_wrapped_layer_keeps_one_mask_and_one_that_cannot_be_kept_is_an_error(monkeypatch):
    model = masked_batchnorms()
    model.fc = nn.Sequential(model.fc, nn.Tanh())
    assert masks_drawn(model, monkeypatch) == 6
    model.fc = nn.Sequential(nn.Linear(512, 2))
    with pytest.raises(ValueError, match="'fc' became a Sequential"):
        model(X)


def test_a_frozen_stage_loses_its_own_masks_only(monkeypatch):
    model = masked_batchnorms()
    model.layer1.eval()
    assert masks_drawn(model, monkeypatch) == 5
