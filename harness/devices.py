"""Which device to use, what it can do, and how much memory there is."""

import os
import re
import shutil
import subprocess

import psutil
import torch


def pick(name: str | None) -> torch.device:
    """The named device, or the best at hand. A GPU that torch cannot use is never passed over."""
    known = ["cpu", "mps"] if torch.mps.is_available() else ["cpu"]
    card, count = _nvidia_card(), torch.cuda.device_count()  # both see unusable cards too
    if card or count:
        known += [f"cuda:{index}" for index in range(max(count, 1))] + ["cuda"]
    if name and name not in known:
        raise ValueError(f"there is no device {name!r} here: choose from {', '.join(known)}")
    device = torch.device(name or known[-1])
    if device.type == "cuda" and not (torch.cuda.is_available() and _has_kernels(device)):
        raise ValueError(
            f"torch {torch.__version__} cannot use the {card or 'GPU'}. PyPI's torch needs driver "
            "580 and a Turing card or later: update the driver, install a build for yours from "
            "https://pytorch.org/get-started/locally/, or pass --device cpu"
        )
    return device


def _nvidia_card() -> str:
    """What the driver reports. It answers even where torch was built without CUDA."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True)
    if answer.returncode:
        return ""
    return answer.stdout.split("\n")[0].replace(", ", " with driver ")


def _has_kernels(device: torch.device) -> bool:
    """Code for sm_XY runs on later cards of generation X, and compute_XY on all later cards."""
    major, minor = torch.cuda.get_device_capability(device)
    for kind, version in re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list())):
        same_generation = int(version) // 10 == major
        if int(version) <= 10 * major + minor and (same_generation or kind == "compute"):
            return True
    return not torch.version.cuda  # AMD's cards have other names


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware computes in bf16. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return f"{torch.cpu.get_capabilities().get('cpu_name')} CPU x{torch.get_num_threads()}"
    return str(device)


def check_memory(needed: int, what: str, remedy: str) -> None:
    """A CPU would swap or be killed, and not raise an error."""
    limit = psutil.virtual_memory().available // 2
    if needed > limit:
        sizes = f"{needed / 1e9:.1f} GB, and the limit is {limit / 1e9:.1f} GB"
        raise ValueError(f"{what} take {sizes}, half of the free memory: {remedy}")
