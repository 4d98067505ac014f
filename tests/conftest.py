import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

import train
from harness import datasets, devices, folded, speed
from harness.splits import Split

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
ROOT = Path(train.__file__).parent
CPU = torch.device("cpu")
TINY = ["--dataset=digits", "--model=densenet-bc-10", "--train-size=80", "--test-size=40"]
HAS_BF16 = devices.has_bf16


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test is seeded, has its own folder, sees the same CPU and cannot reach the real host."""
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(folded, "MIN_WORK", 0)  # so that tiny runs test the fast path
    monkeypatch.setattr(devices, "has_bf16", lambda d: d.type == "cuda" and HAS_BF16(d))
    monkeypatch.setenv("CIFAR_MIRROR", (tmp_path / "no-mirror").as_uri())


@pytest.fixture(params=["fp32", "bf16"])
def precision(request, monkeypatch):
    """A CPU without bf16 emulates it."""
    monkeypatch.setattr(devices, "has_bf16", lambda device: request.param == "bf16")
    return request.param


def assert_rate(events, chance):
    """The mean of n independent events, against Hoeffding's bound for a false alarm of 1e-9."""
    bound = math.sqrt(math.log(2 / 1e-9) / (2 * events.numel()))
    assert bound < 0.05, "too few events for this check to mean anything"
    assert abs(events.double().mean().item() - chance) < bound


def random_images(count=32, shape=(8, 8, 3), device=CPU):
    images = np.random.default_rng(0).integers(256, size=(count, *shape), dtype=np.uint8)
    split = Split(images, (np.arange(count) % 10).astype(str), "noise")
    return datasets.ImageSet(split, split, list("0123456789"), device, flip=True)


def load(dataset, **options):
    return datasets.load(train.Settings(dataset=str(dataset), **options), Path("data"), CPU)


def fastest(network, data, batch_size, plain=False):
    """The model and the optimizer, as `train.train` makes them."""
    model = speed.fastest(network.to(data.device), data, batch_size, plain)
    return model, train.make_optimizer(model, train.Settings())


def train_on(model, optimizer, batches, rate):
    optimizer.param_groups[0]["lr"] = rate
    train.train_epoch(model, optimizer, batches)


def run(*flags):
    train.main([*TINY, "--device=cpu", "--epochs=4", "--out=run", *flags])


def refusal(*flags):
    """The one-line message with which train.py refuses."""
    with pytest.raises(SystemExit) as stop:
        run(*flags)
    assert stop.value.code.startswith("error: ") and "\n" not in stop.value.code
    return stop.value.code


def on_call(monkeypatch, owner, name, number, action):
    """Run `action` just before the given call of a function."""
    original, calls = getattr(owner, name), []

    def wrapper(*args):
        calls.append(None)
        if len(calls) == number:
            action(*args)
        return original(*args)

    monkeypatch.setattr(owner, name, wrapper)


def interrupt(*_):
    raise KeyboardInterrupt
