"""Dropout masks: where they sit and what one draw covers.

schedules.py defines sources, consumers and survival. The method ends with `consumer_dropout`.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from schedules import SCHEDULES, by_input_size

LOCATIONS = ("standard", "pre")  # one mask where a source is stored, or one for each consumer
GRANULARITIES = ("unit", "channel", "layer")  # one draw per value, feature map or source


def check_choice(kind: str, value: str, choices: Iterable[str]) -> None:
    if value not in choices:
        raise ValueError(f"unknown {kind} {value!r}: choose from {', '.join(choices)}")


@dataclass(frozen=True)
class Scheme:
    """The paper's three design choices. The defaults are its specialized dropout."""

    location: str = "pre"
    granularity: str = "channel"
    schedule: str = "v3"
    min_survival: float = 0.5

    def __post_init__(self) -> None:
        check_choice("location", self.location, LOCATIONS)
        check_choice("granularity", self.granularity, GRANULARITIES)
        check_choice("schedule", self.schedule, SCHEDULES)
        if not 0 < self.min_survival <= 1:
            raise ValueError(f"the lowest survival must be in (0, 1], not {self.min_survival}")
        if self.location == "standard" and self.schedule != "uniform":
            raise ValueError(f"schedule {self.schedule} varies by consumer, so needs location pre")


# An arm is one of the alternatives that an experiment compares.
ARMS = {"none": None, "standard": Scheme("standard", "unit", "uniform"), "specialized": Scheme()}


@torch.fx.wrap  # one node when torchvision's feature extraction traces a model
def draw_mask(x: Tensor, survival: Tensor, source: Tensor, granularity: str) -> Tensor:
    """The paper's Θ for x of shape (N, C, H, W): 0 where dropped, 1 / survival where kept.

    `survival` and `source` give, for each channel, its chance to be kept and its source's number.
    """
    if x.shape[1] != len(survival):
        raise ValueError(f"expected {len(survival)} channels, got {x.shape[1]}")
    one_pixel = [1] * (x.ndim - 2)
    if granularity == "unit":  # the draws are fp32, since bf16 would bias the rate
        draws = torch.rand_like(x, dtype=torch.float32)  # (N, C, H, W)
    else:
        shape = [x.shape[0], x.shape[1], *one_pixel]  # (N, C, 1, 1)
        draws = torch.rand(shape, dtype=torch.float32, device=x.device)
    if granularity == "layer":
        draws = draws[:, source]  # the channels of source i all use draw i
    survival = survival.view(-1, *one_pixel)  # (C, 1, 1)
    return (draws < survival) / survival


class SourceDropout(nn.Module):
    """Masks a concatenation of sources: source i has widths[i] channels and keeps survival[i].

    Every call and every sample gets new draws. Evaluation is the identity.
    """

    source: Tensor  # of each channel
    survival_bits: Tensor  # of each channel, held as integers so that `.bfloat16()` cannot round it

    def __init__(
        self, widths: Sequence[int], survival: Sequence[float], granularity: str = "channel"
    ) -> None:
        super().__init__()
        check_choice("granularity", granularity, GRANULARITIES)
        if len(widths) != len(survival):
            raise ValueError(f"got {len(widths)} widths but {len(survival)} survivals")
        if not all(0 < value <= 1 for value in survival):
            raise ValueError(f"each survival must be in (0, 1], not {survival}")
        self.granularity = granularity
        self.lowest, self.highest = min(survival), max(survival)
        source = torch.repeat_interleave(torch.tensor(widths))  # widths 2, 3 give 0, 0, 1, 1, 1
        per_channel = torch.tensor(survival, dtype=torch.float32)[source]
        self.register_buffer("source", source, persistent=False)
        self.register_buffer("survival_bits", per_channel.view(torch.int32), persistent=False)

    @property
    def survival(self) -> Tensor:
        return self.survival_bits.view(torch.float32)

    def mask(self, x: Tensor) -> Tensor:
        return draw_mask(x, self.survival, self.source, self.granularity)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        return x * self.mask(x).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{self.granularity}, survival={self.lowest:.3g}..{self.highest:.3g}"


def consumer_dropout(j: int, widths: Sequence[int], scheme: Scheme) -> SourceDropout:
    """The pre-dropout of consumer j, in a block whose sources 0..n have these widths."""
    n = len(widths) - 1
    schedule = SCHEDULES[scheme.schedule]
    survival = [schedule(i, j, n, scheme.min_survival) for i in range(j)]
    return SourceDropout(widths[:j], survival, scheme.granularity)


# ---- The method ends here: read densenet.py next. The rest puts the masks on someone else's
# ---- network. It uses hooks, so the network's state_dict and its evaluation stay as they were.


def add_specialized_dropout(model: nn.Module, min_survival: float = 0.5) -> nn.Module:
    """Put the paper's method on a DenseNet of torchvision or timm, and return the model."""
    scheme = Scheme(min_survival=min_survival)
    _check_has_no_masks(model)
    blocks = [module for module in model.modules() if _is_dense_block(module)]
    if not blocks:
        others = "ours takes dropout='specialized', and other networks take add_pre_dropout"
        raise ValueError(f"this is no DenseNet of torchvision or timm: {others}")
    for block in blocks:
        layers: list = list(block.children())
        widths = [layers[0].conv1.in_channels] + [layer.conv2.out_channels for layer in layers]
        for j, layer in enumerate(layers, start=1):
            _attach(layer, "norm1", consumer_dropout(j, widths, scheme), axis=1)
        # The block would run a child of its own as a layer, so its last layer holds this mask.
        dropout = consumer_dropout(len(layers) + 1, widths, scheme)
        layers[-1].block_dropout = dropout.to(layers[-1].conv1.weight.device).train(block.training)
        block.register_forward_hook(_mask_block_output)
    return model


def add_pre_dropout(
    model: nn.Module, sites: Iterable[str], example_input: Tensor, min_survival: float = 0.5
) -> nn.Module:
    """Put channel masks on the inputs of the layers named in `sites`, and return the model.

    This is the paper's method for networks without dense blocks: smaller inputs are dropped
    more. `example_input` is run once to measure them.
    """
    Scheme(min_survival=min_survival)  # checks the value
    _check_has_no_masks(model)
    is_our_densenet = any(hasattr(module, "standard_dropouts") for module in model.modules())
    if is_our_densenet or any(_is_dense_block(module) for module in model.modules()):
        raise ValueError("a DenseNet takes add_specialized_dropout, and ours dropout='specialized'")
    sites = set(sites)
    if not sites:
        raise ValueError("sites is empty: name at least one layer")
    layers = dict(model.named_modules())
    calls = _input_shapes(model, example_input)
    axes = {}
    for site in sites:
        if site not in layers:
            raise ValueError(f"no layer is named {site!r}: see model.named_modules()")
        if len(calls.get(site, [])) != 1:
            raise ValueError(f"{site!r} must run exactly once in a forward pass, on a tensor")
        axes[site] = _channel_axis(site, layers[site], calls[site][0], len(example_input))

    shapes = {site: calls[site][0] for site in calls if site in sites}  # in the order of the calls
    survivals = by_input_size([shape[1:].numel() for shape in shapes.values()], min_survival)
    for site, survival in zip(shapes, survivals, strict=True):
        dropout = SourceDropout([shapes[site][axes[site]]], [survival])
        # The innermost module around the site that is called, as a ModuleList is not.
        around = max((name for name in calls if site.startswith(f"{name}.")), key=len, default="")
        _attach(layers[around], site.removeprefix(f"{around}."), dropout, axes[site])
    return model


def _attach(around: nn.Module, site: str, dropout: SourceDropout, axis: int) -> None:
    """Mask the input of a layer now, and see to it again whenever the module around it runs."""
    _keep_mask(site, dropout, axis, around, ())
    around.register_forward_pre_hook(partial(_keep_mask, site, dropout, axis))


def _keep_mask(site: str, dropout: SourceDropout, axis: int, around: Any, args: tuple) -> None:
    """Fine-tuning often freezes a BatchNorm or replaces it, and neither may end its mask."""
    layer = around.get_submodule(site)
    for part in layer.modules():  # the layer, or the one that it now wraps
        if _mask_input in part._forward_pre_hooks.values():
            part.pre_dropout.training = around.training
            return
    if isinstance(layer, nn.Sequential):
        raise ValueError(f"{site!r} became a Sequential: add the masks after replacing it")
    device = next(around.parameters(), dropout.source).device
    layer.pre_dropout = dropout.to(device).train(around.training)
    layer.channel_axis = axis
    layer.register_forward_pre_hook(_mask_input)


def _check_has_no_masks(model: nn.Module) -> None:
    if any(isinstance(module, SourceDropout) for module in model.modules()):
        raise ValueError("this model already has its masks")


def _is_dense_block(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleDict) and "denselayer1" in module


def _channel_axis(site: str, layer: nn.Module, shape: torch.Size, batch_size: int) -> int:
    """The axis that this layer reads as channels: 1, or -1 for the last."""
    if isinstance(layer, nn.modules.conv._ConvNd | nn.modules.batchnorm._BatchNorm | nn.GroupNorm):
        return 1
    # Not LayerNorm's subclasses: some of them read axis 1, and some the last.
    is_layer_norm = type(layer) is nn.LayerNorm and len(layer.normalized_shape) == 1
    if not (isinstance(layer, nn.Linear) or is_layer_norm):
        raise ValueError(
            f"cannot tell which axis {site!r}, a {type(layer).__name__}, reads as channels: "
            "name a convolution, BatchNorm, GroupNorm, Linear or LayerNorm in or after it"
        )
    if len(shape) > 2 and shape[0] != batch_size:
        raise ValueError(f"{site!r} reads {tuple(shape)}: its input must have the batch first")
    return -1


def _mask_input(layer: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    masked = layer.pre_dropout(args[0].movedim(layer.channel_axis, 1))
    return masked.movedim(1, layer.channel_axis), *args[1:]


def _mask_block_output(block: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    last_layer = list(block.children())[-1]
    return last_layer.get_submodule("block_dropout")(output)


def _input_shapes(model: nn.Module, example_input: Tensor) -> dict[str, list[torch.Size]]:
    """What each module is called on, in the order of a forward pass that leaves no trace."""
    names = {module: name for name, module in model.named_modules()}
    shapes = defaultdict(list)

    def record(module: nn.Module, args: tuple[object, ...]) -> None:
        if args and isinstance(args[0], Tensor):
            shapes[names[module]].append(args[0].shape)

    with ExitStack() as undo, torch.no_grad():
        for module in names:
            undo.enter_context(module.register_forward_pre_hook(record))
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        model(example_input)
    return shapes
