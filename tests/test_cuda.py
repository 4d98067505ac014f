"""The compiled step with its CUDA graphs, held to the plain one. These need a GPU."""

import copy
from pathlib import Path

import pytest
import torch
from conftest import assert_rate, fastest, random_images, run, train_on
from torch._dynamo.utils import counters

from densenet import DenseNet
from dropout import ARMS, SourceDropout
from harness import devices, storage
from trained import load_run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
CUDA = torch.device("cuda")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def compiled(network, data, batch_size):
    model, optimizer = fastest(network, data, batch_size)
    assert model.compile_for == batch_size
    return model, optimizer


@pytest.mark.parametrize("arm", ARMS)
def test_the_compiled_model_proves_itself_and_is_recorded(arm):
    compiled(DenseNet(16, dropout=arm), random_images(100, device=CUDA), 16)
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("arm", ARMS)
def test_an_epoch_with_a_drop_of_the_rate_ends_where_the_plain_one_does(monkeypatch, arm):
    monkeypatch.setattr(devices, "has_bf16", lambda device: False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    data = random_images(100, device=CUDA)
    networks = [DenseNet(10, dropout=arm)]
    networks.append(copy.deepcopy(networks[0]))
    for model, optimizer in fastest(networks[0], data, 16, True), compiled(networks[1], data, 16):
        torch.manual_seed(1)
        for rate in 0.01, 0.001:
            train_on(model, optimizer, data.augmented_batches(16), rate)
    torch.testing.assert_close(*(net.state_dict() for net in networks), atol=1e-3, rtol=1e-3)


def test_replays_draw_new_masks_that_are_independent_and_follow_the_seed():
    class Probe(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.dropout, self.network = SourceDropout([1024], [0.5]), DenseNet(10)
            self.register_buffer("seen", torch.zeros(64, 1024))

        def forward(self, x):
            self.seen.copy_(self.dropout(x.new_ones(len(x), 1024, 2, 2)).mean((2, 3)))
            return self.network(x)

    data, probe = random_images(512, device=CUDA), Probe()
    model, optimizer = compiled(probe, data, 64)
    batch, kept = next(data.augmented_batches(64)), []
    for seed in 1, None, 1:
        if seed:
            torch.manual_seed(seed)
        train_on(model, optimizer, [batch], 0.1)
        kept.append(probe.seen > 0)
    assert_rate(kept[0] & kept[1], 0.25)
    assert_rate(kept[0][:, ::2] & kept[0][:, 1::2], 0.25)
    assert_rate(kept[0][::2] & kept[0][1::2], 0.25)
    assert torch.equal(kept[0], kept[2])


def test_later_epochs_neither_compile_nor_wait_for_the_gpu():
    def batches_that_forbid_waiting():
        batches = list(data.augmented_batches(16))
        torch.cuda.set_sync_debug_mode("error")
        yield from batches
        torch.cuda.set_sync_debug_mode("default")

    data, network = random_images(100, device=CUDA), DenseNet(10)
    model, optimizer = compiled(network, data, 16)
    train_on(model, optimizer, data.augmented_batches(16), 0.1)
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            train_on(model, optimizer, batches_that_forbid_waiting(), 0.1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert network.exits[2][0].num_batches_tracked == 14


@pytest.mark.parametrize("model", ["densenet-bc-10", "alexnet"])
def test_a_gpu_run_learns_and_loads_on_a_cpu(model):
    run("--device=cuda", f"--model={model}", "--train-size=400", "--epochs=24", "--batch-size=32")
    assert storage.read_log(Path("run"))[-1].test_error < 50
    assert load_run("run")[0](torch.zeros(1, 1, 8, 8)).isfinite().all()
