import copy
from functools import partial

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.profiler import profile

from densenet import DenseNet
from dropout import ARMS, GRANULARITIES, Scheme
from harness.folded import folded_forward, folding_pays

schemes = st.one_of(
    st.none(),
    st.builds(Scheme, st.just("standard"), st.sampled_from(GRANULARITIES), st.just("uniform")),
    st.builds(
        Scheme,
        granularity=st.sampled_from(["channel", "layer"]),
        schedule=st.sampled_from(["uniform", "v1", "v2", "v3"]),
        min_survival=st.floats(0.1, 1),
    ),
)


def outcome(model, x, make_forward):
    """Logits, every gradient and every buffer, from a copy of the model and fixed masks."""
    model, x = copy.deepcopy(model), x.clone().requires_grad_()
    forward = make_forward(model)
    torch.manual_seed(1)
    logits = forward(x)
    logits.double().sin().sum().backward()
    return logits, x.grad, {n: p.grad for n, p in model.named_parameters()}, model.state_dict()


def plain(model):
    return model


def folded(model):
    return partial(folded_forward, model)


@settings(max_examples=80)
@example(2, True, ARMS["specialized"], 1, (8, 8), True)
@given(
    st.integers(1, 4),
    st.booleans(),
    schemes,
    st.integers(1, 5),
    st.tuples(st.integers(8, 13), st.integers(8, 13)),
    st.sampled_from([True, True, True, False]),
)
def test_the_folded_model_is_the_plain_model(n, bottleneck, scheme, batch, size, training):
    torch.manual_seed(0)
    model = DenseNet(n * (6 if bottleneck else 3) + 4, 3, bottleneck, 5, scheme)
    model.double().train(training).to(memory_format=torch.channels_last)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:  # BatchNorm away from its start, with scales of both signs
            tensor.copy_(
                torch.randn_like(tensor).exp() if "var" in name else torch.randn_like(tensor)
            )
    x = torch.randn(batch, 3, *size).double().contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(
        outcome(model, x, folded), outcome(model, x, plain), atol=1e-8, rtol=1e-8
    )


def test_fp32_statistics_survive_a_large_mean():
    model, x = DenseNet(10, dropout="none"), torch.randn(8, 3, 8, 8)
    model.stem.register_forward_hook(lambda *call: call[2] + 1000)
    key = "blocks.0.layers.0.0.running_var"
    exact = outcome(copy.deepcopy(model).double(), x.double(), plain)[3][key]
    torch.testing.assert_close(outcome(model, x, folded)[3][key], exact.float(), atol=0, rtol=1e-4)


def test_folding_in_bf16_is_about_as_accurate_as_autocast_alone():
    model, x = DenseNet(22), torch.randn(32, 3, 16, 16)

    def gradient(make_forward, bf16):
        autocast = torch.autocast("cpu", torch.bfloat16, bf16)
        grads = outcome(model, x, lambda m: autocast(make_forward(m)))[2]
        return torch.cat([grad.flatten() for grad in grads.values()])

    exact = gradient(plain, False)
    assert (gradient(folded, True) - exact).norm() < 1.5 * (gradient(plain, True) - exact).norm()


def test_memory_is_linear_in_depth_where_the_plain_models_is_not():
    def growth(make_forward):
        kept = []
        for depth in 22, 58, 94:
            forward, x = make_forward(DenseNet(depth)), torch.randn(2, 3, 32, 32)
            with profile(profile_memory=True) as record:
                logits = forward(x)
            kept.append(sum(event.self_cpu_memory_usage for event in record.key_averages()))
            del logits
        return (kept[2] - kept[1]) / (kept[1] - kept[0])

    assert growth(folded) < 1.05 and growth(plain) > 1.3


def test_a_loss_that_is_kept_does_not_keep_the_blocks_buffers():
    model, x = DenseNet(22), torch.randn(8, 3, 32, 32)
    with profile(profile_memory=True) as record:
        loss = folded(model)(x).sum()
        loss.backward()
        model.zero_grad()
    kept = sum(event.self_cpu_memory_usage for event in record.key_averages())
    assert kept < x.nbytes, "the first block's features alone take 20 times that"


def test_all_but_unit_wise_pre_dropout_and_tiny_batches_are_folded(monkeypatch):
    monkeypatch.undo()

    def is_folded(dropout, batch_size):
        return folding_pays(DenseNet(40, dropout=dropout), batch_size * 32 * 32)

    assert all(is_folded(arm, 64) for arm in ARMS)
    assert not is_folded(Scheme(granularity="unit"), 64) and not is_folded("specialized", 2)
