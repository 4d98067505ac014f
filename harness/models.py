"""A network from its name."""

import re

import torch
from torch import nn

from densenet import DenseNet, layers_per_block
from dropout import Scheme, add_pre_dropout
from harness.convnets import CONVNETS
from harness.devices import check_memory

NAMES = f"densenet-DEPTH, densenet-bc-DEPTH, {', '.join(CONVNETS)}"
MAX_DEPTH = 1000


def check(name: str, growth_rate: int, dropout: Scheme | None) -> None:
    if name not in CONVNETS:
        _depth_and_bottleneck(name)
    elif dropout and dropout != Scheme(min_survival=dropout.min_survival):
        raise ValueError(f"{name} has no dense blocks: its dropout is none or specialized")
    elif growth_rate != 12:
        raise ValueError(f"{name} has no dense blocks, and so no --growth-rate")


def build(
    name: str, growth_rate: int, dropout: Scheme | None, num_classes: int, shape: list[int]
) -> nn.Module:
    """For images of `shape`: channels, height, width."""
    if name in CONVNETS:
        model, sites = CONVNETS[name](num_classes, shape[0])
        if dropout:
            add_pre_dropout(model, sites, torch.zeros(1, *shape), dropout.min_survival)
        return model
    depth, bottleneck = _depth_and_bottleneck(name)
    with torch.device("meta"):  # shapes alone
        parameters = count_parameters(DenseNet(depth, growth_rate, bottleneck, dropout=None))
    # 4 bytes each, for the weight, its gradient, its momentum and the checkpoint's copies
    check_memory(20 * parameters, f"{parameters:,} parameters", "lower the depth or --growth-rate")
    return DenseNet(depth, growth_rate, bottleneck, num_classes, dropout, in_channels=shape[0])


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _depth_and_bottleneck(name: str) -> tuple[int, bool]:
    match = re.fullmatch(r"densenet(?P<bc>-bc)?-(?P<depth>\d+)", name)
    if not match:
        raise ValueError(f"unknown model {name!r}: choose from {NAMES}")
    depth, bottleneck = int(match["depth"]), bool(match["bc"])
    if depth > MAX_DEPTH:
        raise ValueError(f"the depth must be {MAX_DEPTH} or less, not {depth}")
    layers_per_block(depth, bottleneck)  # refuses an impossible depth
    return depth, bottleneck
