"""DenseNet's forward pass without a concatenated, masked or normalised copy of the features.

It has the same parameters, masks and result. docs/performance.md derives the algebra.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from densenet import DenseNet
from dropout import SourceDropout

NHWC = torch.channels_last
relu_backward = torch.ops.aten.threshold_backward
INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size in bytes
MIN_WORK = 131_072  # pixels per batch x layers per block; below, folding's many small steps lose


def folding_pays(model: nn.Module, batch_pixels: int) -> bool:
    if not isinstance(model, DenseNet):
        return False
    block: Any = model.blocks[0]
    has_unit_masks = getattr(block.output_dropout, "granularity", None) == "unit"  # cannot fold
    return not has_unit_masks and batch_pixels * len(block.layers) >= MIN_WORK


def folded_forward(model: Any, images: Tensor) -> Tensor:
    x = model.stem(images)
    for block, transition_or_head in zip(model.blocks, model.exits, strict=True):
        last_norm, _relu, *last_modules = transition_or_head
        sources = _Sources(x, last_norm)
        steps = zip(block.pre_dropouts, block.layers, block.standard_dropouts, strict=True)
        for pre_dropout, layer, standard_dropout in steps:
            norm, _relu, conv, *after_bottleneck = layer
            x = sources.read(pre_dropout, norm, conv.weight.to(x.dtype))
            for module in after_bottleneck:
                x = _ReLU.apply(x) if type(module) is nn.ReLU else module(x)
            sources.append(standard_dropout(x))
        x = sources.read(block.output_dropout, last_norm, None)
        if isinstance(last_modules[0], nn.Conv2d):
            last_modules.reverse()  # pooling commutes with a 1x1 conv, and quarters its work
        for module in last_modules:
            x = module(x)
    return x


class _Sources:
    """A block's features and their gradients, one buffer each, and their per-sample moments."""

    def __init__(self, x: Tensor, last_norm: nn.BatchNorm2d) -> None:
        shape = len(x), last_norm.num_features, *x.shape[2:]
        self.values = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=NHWC)
        self.grads = torch.zeros_like(self.values) if x.requires_grad else self.values
        self.measure = last_norm.training or x.requires_grad
        self.moments = last_norm.weight.new_empty(2, len(x), 0)  # mean and variance, (2, N, C)
        self.width = 0
        self.append(x)

    def append(self, x: Tensor) -> None:
        new = slice(self.width, self.width + x.shape[1])
        self.values[:, new] = x.detach()
        self.width = new.stop
        if self.measure:
            moments = _Moments.apply(x, self.grads[:, new])
            self.moments = torch.cat([self.moments, moments], dim=2)

    def read(self, dropout: nn.Module, norm: Any, weight: Tensor | None) -> Tensor:
        """conv(relu(norm(dropout(all sources so far)))); without a weight, no conv."""
        x, grads = self.values[:, : self.width], self.grads[:, : self.width]
        mask = None
        if isinstance(dropout, SourceDropout) and dropout.training:
            mask = dropout.mask(x).flatten(1).to(self.moments.dtype)  # (N, C)
        if norm.training:
            means, variances = self.moments
            if mask is not None:
                means, variances = means * mask, variances * mask.square()
            mean = means.mean(0)
            var = (variances + (means - mean).square()).mean(0)  # within plus between samples
            count = x.numel() // self.width
            norm.running_mean.lerp_(mean.detach(), norm.momentum)
            norm.running_var.lerp_(var.detach() * (count / (count - 1)), norm.momentum)
            norm.num_batches_tracked += 1
        else:
            mean, var = norm.running_mean, norm.running_var
        scale = norm.weight * (var + norm.eps).rsqrt()
        shift = norm.bias - mean * scale
        scale = scale.expand(len(x), -1) if mask is None else scale * mask
        return _Consumer.apply(scale, shift, weight, x, grads, self.moments)


class _Moments(torch.autograd.Function):
    """A source's mean and variance per (sample, channel).

    Every consumer takes these as an input, so autograd comes back here only after all of them
    have added their share to `grad`, this source's part of the gradient buffer.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, grad: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32), copy=True)
        mean = wide.mean(2).mean(2)
        squares = wide.sub_(_along_rows(mean, x)).square_()
        var = squares.mean(2).mean(2)
        ctx.save_for_backward(x, mean)
        ctx.grad = grad
        return torch.stack([mean, var])

    @staticmethod
    def backward(ctx: Any, d_moments: Tensor) -> tuple[Tensor, None]:
        x, mean = ctx.saved_tensors
        d_mean, d_var = d_moments / (x.shape[2] * x.shape[3])
        d_x = ctx.grad.to(mean.dtype, memory_format=NHWC, copy=True)
        del ctx.grad
        # d_x += d_mean + 2 (x - mean) d_var, in two passes over x
        d_x.addcmul_(x, _along_rows(2 * d_var, x))
        d_x.add_(_along_rows(d_mean - 2 * d_var * mean, x))
        return d_x, None


def _along_rows(per_channel: Tensor, x: Tensor) -> Tensor:
    """(N, C) as (N, C, 1, W), so that inner loops run over a row, not over a dozen channels."""
    rows = per_channel[:, :, None, None].expand(-1, -1, 1, x.shape[3])
    return rows.contiguous(memory_format=NHWC)


class _Consumer(torch.autograd.Function):
    """conv(relu(scale x + shift)). Keeps no activation, and adds x's gradient to `grads`.

    The last input is the sources' moments. It only orders the backward pass: see `_Moments`.
    """

    @staticmethod
    def forward(
        ctx: Any, scale: Tensor, shift: Tensor, weight: Any, x: Tensor, grads: Tensor, _: Tensor
    ) -> Tensor:
        scale = scale.to(x.dtype)[..., None, None]  # (N, C, 1, 1)
        shift = shift.to(x.dtype)[..., None, None]  # (C, 1, 1)
        ctx.inputs = scale, shift, weight, x, grads  # x's buffer is appended to, never changed
        active = torch.addcmul(shift, x, scale)
        _bits(active).relu_()
        if weight is None:
            return active
        return F.conv2d(active, weight, padding=weight.shape[2] // 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        scale, shift, weight, x, grads = ctx.inputs
        del ctx.inputs  # or the buffers would live on with the loss, into the next step
        active = torch.addcmul(shift, x, scale)
        _bits(active).relu_()
        d_weight = None
        if weight is not None:
            padding = [weight.shape[2] // 2] * 2
            wanted = [True, True, False]  # the gradients of input and weight, not of a bias
            grad, d_weight, _ = torch.ops.aten.convolution_backward(
                grad, active, weight, None, [1, 1], padding, [1, 1], False, [0, 0], 1, wanted
            )
        grad = relu_backward(_bits(grad), _bits(active), 0, grad_input=_bits(active)).view(x.dtype)
        grads.addcmul_(grad, scale)
        d_shift = grad.sum((2, 3))
        d_scale = grad.mul_(x).sum((2, 3))
        return d_scale, d_shift, d_weight, None, None, None


def _bits(x: Tensor) -> Tensor:
    """A float is positive just when its bits are, and a CPU compares integers faster than bf16."""
    return x.view(INTEGERS[x.element_size()])


class _ReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(_bits(x).relu_())  # in place
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        relu_backward(_bits(grad), *ctx.saved_tensors, 0, grad_input=_bits(grad))  # in place
        return grad
