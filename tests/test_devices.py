"""A GPU that torch cannot use is named. Stand-ins play the driver and the card."""

import os
from pathlib import Path

import pytest
import torch
from conftest import refusal, run

from harness import devices
from study.__main__ import main as reproduce

PYPI_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def machine(monkeypatch):
    def install(driver, count, capability=None, architectures=PYPI_ARCHITECTURES):
        answer = f"echo 'Tesla Z, {driver}'" if driver else "exit 9"
        Path("nvidia-smi").write_text(f"#!/bin/sh\n{answer}\n")
        Path("nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla Z")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)

    return install


@pytest.mark.parametrize(
    "gpu, cause",
    [
        (("535.1", 1), "cannot use the Tesla Z with driver 535.1.*driver 580"),
        (("590.1", 0), "cannot use the Tesla Z.*install a build"),  # torch was built without CUDA
        ((None, 1), "cannot use the GPU"),  # a container without nvidia-smi
        (("580.1", 1, (7, 0)), "cannot use the Tesla Z.*Turing"),
        (("580.1", 1, (12, 0), ["sm_80", "sm_90"]), "cannot use the Tesla Z"),
    ],
)
def test_an_unusable_gpu_stops_every_command_once_with_the_remedy(machine, gpu, cause):
    machine(*gpu)
    for name in None, "cuda", "cuda:0":
        with pytest.raises(ValueError, match=f"{cause}.*--device cpu"):
            devices.pick(name)
    for arguments in [], ["table1"], ["table1", "--gpus=0"]:
        with pytest.raises(SystemExit, match=cause):
            reproduce(arguments)
    assert not Path("runs").exists()


def test_the_cpu_still_trains_beside_it(machine, monkeypatch):
    machine("535.1", 1)
    assert "driver 580" in refusal("--device=cuda:0")
    run("--epochs=1")
    assert Path("run/checkpoint.pt").exists()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert devices.pick(None).type == "cpu"


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (9, 0), (13, 0)])
def test_a_usable_gpu_is_the_default(machine, capability):
    machine("580.1", 2, capability)
    assert devices.pick(None).type == "cuda" and devices.pick("cuda:1").index == 1
    with pytest.raises(
        ValueError, match="no device .cuda:2. here: choose from cpu, cuda:0, cuda:1"
    ):
        devices.pick("cuda:2")


def test_without_a_gpu_the_default_is_the_cpu(machine):
    machine(None, 0)
    assert devices.pick(None).type == "cpu"
