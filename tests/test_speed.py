"""A faster form trains the model as it is written, or is left out."""

import copy
import shutil

import pytest
import torch
from conftest import HAS_BF16, fastest, random_images, train_on
from torch import nn

import densenet
from densenet import DenseBlock, DenseNet
from dropout import ARMS, Scheme, SourceDropout
from harness import devices, folded, speed


@pytest.fixture
def compiling(monkeypatch):
    """The CPU takes the path of a GPU."""
    monkeypatch.setattr(folded, "MIN_WORK", float("inf"))
    monkeypatch.setattr(speed, "COMPILED_DEVICES", ["cpu"])


def after_an_epoch(network, plain=False):
    data, network = random_images(20), copy.deepcopy(network)
    model, optimizer = fastest(network, data, 8, plain)
    torch.manual_seed(1)
    train_on(model, optimizer, data.augmented_batches(8), 0.01)
    return network.state_dict()


@pytest.mark.parametrize("arm", ARMS)
def test_the_fold_proves_itself_and_its_trial_leaves_no_trace(arm, precision, capsys):
    network = DenseNet(16, dropout=arm)
    before = copy.deepcopy(network.state_dict())
    model, _ = fastest(network, random_images(), 8)
    assert model.is_folded and model.precision == precision and not capsys.readouterr().err
    torch.testing.assert_close(network.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("depth, bottleneck", [(148, True), (40, False), (400, True)])
def test_rounding_never_switches_the_fold_off_in_a_deep_network(depth, bottleneck):
    assert fastest(DenseNet(depth, 2, bottleneck), random_images(), 8)[0].is_folded


@pytest.mark.parametrize("arm", ["none", "specialized"])  # unit masks follow the memory layout
def test_a_machine_without_bf16_trains_like_the_plain_path(arm):
    network = DenseNet(16, dropout=arm)
    fast, plain = after_an_epoch(network), after_an_epoch(network, plain=True)
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=1e-3)


def with_part(place, make):
    def edit(monkeypatch, composite=densenet.composite):
        def edited(inputs, outputs, kernel):
            parts = composite(inputs, outputs, kernel)
            parts[place] = make(inputs, outputs, kernel)
            return parts

        monkeypatch.setattr(densenet, "composite", edited)

    return edit


def with_forward(owner, change):
    def edit(monkeypatch, forward=owner.forward):
        monkeypatch.setattr(owner, "forward", lambda self, x: change(self, forward(self, x)))

    return edit


EDITS = {
    "LeakyReLU": with_part(1, lambda *_: nn.LeakyReLU()),
    "a slope of a millionth": with_part(1, lambda *_: nn.LeakyReLU(1e-6)),
    "ReLU6": with_part(1, lambda *_: nn.ReLU6()),
    "GroupNorm": with_part(0, lambda inputs, *_: nn.GroupNorm(1, inputs)),
    "a bias": with_part(2, lambda a, b, k: nn.Conv2d(a, b, k, padding=k // 2)),
    "scaled masks": with_forward(SourceDropout, lambda _, x: 1.001 * x + 0.001),
    "evaluation alone": with_forward(DenseNet, lambda net, x: x if net.training else x / 2),
    "a rare event": with_forward(DenseBlock, lambda _, x: x * (torch.rand(()) > 1e-9)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_any_edit_switches_the_fold_off_in_one_line_and_is_trained(monkeypatch, capsys, edit):
    EDITS[edit](monkeypatch)
    network = DenseNet(16)
    trained = after_an_epoch(network)
    (notice,) = capsys.readouterr().err.splitlines()
    assert notice.startswith("Training without folded blocks")
    monkeypatch.setattr(folded, "MIN_WORK", float("inf"))
    torch.testing.assert_close(trained, after_an_epoch(network), atol=0, rtol=0)


def no_python_h(model, images):
    model(images)  # so that it leaves a trace to clean up
    raise RuntimeError("Python.h: No such file\nand a hundred more lines")


def wrong_logits(model, images):
    return model(images).flip(1)


def not_finite(model, images):
    return model(images) * torch.nan


def doubled_gradients(model, images):
    logits = model(images)
    return 2 * logits - logits.detach()


def statistics_twice(model, images):
    with torch.random.fork_rng([]):
        model(images)
    return model(images)


def stalled_stream(model, images):
    with torch.random.fork_rng([]):
        return model(images)


def recorded_masks(model, images):
    torch.manual_seed(2)  # those of the call that is judged
    return model(images)


def stale_batch(model, images):
    return model(vars(model).setdefault("first_batch", images))


@pytest.mark.parametrize(
    "fault, cause",
    [
        (no_python_h, "Python.h: No such file"),
        (wrong_logits, "its logits differ"),
        (not_finite, "its logits differ"),
        (doubled_gradients, "its gradients differ"),
        (statistics_twice, "its BatchNorm statistics differ"),
        (stalled_stream, "its next random numbers differ"),
        (recorded_masks, "it repeats its masks"),
        (stale_batch, "differ from the uncompiled"),
    ],
)
def test_a_compiler_that_raises_or_is_wrong_is_named_and_left_out(
    monkeypatch, capsys, compiling, precision, fault, cause
):
    network = DenseNet(10)
    monkeypatch.setattr(torch, "compile", lambda model, **_: lambda x: fault(model, x))
    without_it = after_an_epoch(network)
    start, failure = capsys.readouterr().err.splitlines()
    assert "takes minutes" in start
    assert failure.startswith("Training without torch.compile") and cause in failure
    monkeypatch.setattr(speed, "COMPILED_DEVICES", [])
    torch.testing.assert_close(without_it, after_an_epoch(network), atol=0, rtol=0)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("scheme", [Scheme(), Scheme(granularity="unit")], ids=["channel", "unit"])
def test_the_real_compiler_trains_as_the_eager_model_and_compiles_once(
    monkeypatch, capsys, tmp_path, compiling, scheme
):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))  # not code built for another CPU
    network = nn.Sequential(DenseBlock(3, 2, 2, False, scheme), *densenet.classifier(7, 10))
    twin, data = copy.deepcopy(network), random_images(20)
    model, optimizer = fastest(network, data, 8)
    errors = capsys.readouterr().err
    if "CompileError" in errors or "InvalidCxxCompiler" in errors:
        pytest.skip(errors)
    assert model.compile_for == 8, errors
    monkeypatch.setattr(speed, "COMPILED_DEVICES", [])
    with torch.compiler.set_stance("fail_on_recompile"):
        for form in (model, optimizer), fastest(twin, data, 8):
            torch.manual_seed(1)
            train_on(*form, data.augmented_batches(8), 0.1)  # ends with a smaller batch
    torch.testing.assert_close(network.state_dict(), twin.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("capable", [True, False])
def test_cuda_gets_bf16_and_channels_last_only_if_the_card_computes_in_bf16(monkeypatch, capable):
    def supported(including_emulation=True):
        return capable or including_emulation

    monkeypatch.setattr(devices, "has_bf16", HAS_BF16)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", supported)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    model = speed.Fast(DenseNet(10), torch.device("cuda"), compile_for=None)
    assert model.bf16 == (model.layout == torch.channels_last) == capable
