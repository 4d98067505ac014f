"""Faster forms of a model. One that rewrites the model must first prove itself against it."""

import copy
import ctypes
import platform
import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness import devices, models
from harness.console import going_on
from harness.datasets import ImageSet
from harness.folded import folded_forward, folding_pays

type Forward = Callable[[Tensor], Tensor]  # images to logits
COMPILER_OPTIONS: dict = {
    "triton.cudagraphs": True,  # on CUDA, it records the kernels once and replays them
    "fallback_random": True,  # its own random numbers can repeat a mask: pytorch/pytorch#198333
    "reorder_for_peak_memory": False,  # that may reorder the draws: pytorch/pytorch#192635
}
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h
COMPILED_DEVICES = ["cuda"]  # on a CPU, compiling a network with masks slows it down


class Fast(nn.Module):
    """A model in bf16 and channels-last where these pay, and perhaps folded or compiled."""

    def __init__(self, model: nn.Module, device: torch.device, compile_for: int | None) -> None:
        super().__init__()
        if device.type == "cuda":
            torch.cuda.set_device(device.index or 0)  # for graphs and capabilities
            torch.backends.cudnn.benchmark = True
        elif platform.libc_ver()[0] == "glibc":  # keep freed pages: the next step needs them again
            ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)
            ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
        self.bf16 = devices.has_bf16(device)
        self.precision = "bf16" if self.bf16 else "fp32"
        self.layout = torch.channels_last
        if device.type == "cuda" and not self.bf16:  # it slows fp32 there: pytorch/pytorch#44943
            self.layout = torch.contiguous_format
        self.model = model.to(memory_format=self.layout)  # type: ignore[call-overload]
        self.is_folded = False
        self.compile_for = compile_for  # a batch size: an epoch's smaller last batch stays eager
        if compile_for:
            self.compiled = torch.compile(model, dynamic=False, options=COMPILER_OPTIONS)

    def forward(self, images: Tensor) -> Tensor:
        forward: Forward = self.model
        if self.is_folded:
            forward = partial(folded_forward, self.model)
        elif self.training and len(images) == self.compile_for:
            forward = self.compiled
        with torch.autocast(images.device.type, torch.bfloat16, self.bf16, cache_enabled=False):
            return forward(images.clone(memory_format=self.layout)).float()


def fastest(model: nn.Module, data: ImageSet, batch_size: int, plain: bool) -> nn.Module:
    """Leaves the weights and BatchNorm's statistics as it found them."""
    batch_size = min(batch_size, data.summary.train_images)
    if plain or data.device.type == "mps":  # channels-last has given wrong gradients there
        _check_activations_fit(model, data, batch_size)
        return model
    fast = Fast(model, data.device, compile_for=None)
    if data.device.type == "cpu":
        with going_on("Training without folded blocks"):
            if folding_pays(model, batch_size * data.pixels):
                _check_folding(model, channels=data.summary.shape[0])
                fast.is_folded = True
    _check_activations_fit(fast, data, batch_size)
    if data.device.type in COMPILED_DEVICES:
        print("Compiling the model. This takes minutes.", file=sys.stderr)
        with going_on("Training without torch.compile"):
            fast = _compiled(fast, data, batch_size)
    return fast


def outcome(forward: Forward, model: nn.Module, images: Tensor, seed: int = 0) -> dict[str, Tensor]:
    """What a forward and a backward pass give. They leave no trace in the model."""
    before = copy.deepcopy(model.state_dict())
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    torch.manual_seed(seed)  # the same masks for every form of the model
    try:
        logits = forward(images)
        loss = F.cross_entropy(logits, logits.new_zeros(len(images), dtype=torch.int64))
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        changes = [after - before[name] for name, after in model.state_dict().items()]
    finally:
        model.load_state_dict(before)
    return {
        "logits": logits.detach().clone(),  # a CUDA graph's next call overwrites its outputs
        "gradients": torch.cat([gradient.flatten() for gradient in gradients]),
        "BatchNorm statistics": torch.cat([change.flatten() for change in changes]),
        "next random numbers": torch.rand(100, device=images.device),
    }


def _check_folding(model: nn.Module, channels: int) -> None:
    """Folding restates densenet.py, so in float64 any edit there shows as a difference."""
    twin = copy.deepcopy(model).double()
    # Large values and moved weights, or a cap or a weight that starts at 0 could hide an edit.
    images = 100 * torch.randn(3, channels, 16, 16, dtype=torch.float64)
    for parameter in twin.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    for training in True, False:
        twin.train(training)
        expected = outcome(twin, twin, images)
        for name, value in outcome(partial(folded_forward, twin), twin, images).items():
            if not (value - expected[name]).norm() <= 1e-9 * expected[name].norm():
                raise RuntimeError(f"their {name} are not those of the model as it is written")


def _compiled(eager: Fast, data: ImageSet, batch_size: int) -> Fast:
    model = eager.train().model
    fast = Fast(model, data.device, compile_for=batch_size)
    for seed in range(3):  # CUDA graphs warm up, are recorded, and only then are replayed
        images = next(data.augmented_batches(batch_size))[0][:batch_size]
        third = outcome(fast, model, images, seed)
    # A deep network magnifies rounding errors: in bf16, a first gradient can be off by half.
    # So the yardstick is what a noise of a few grey levels does to the uncompiled model.
    expected = outcome(eager, model, images, seed)
    noisy = outcome(eager, model, images + 0.03 * torch.randn_like(images), seed)
    for name, value in expected.items():
        allowed = 0.05 * value.norm() + 2 * (noisy[name] - value).norm()
        if not (third[name] - value).norm() <= allowed:
            raise RuntimeError(f"its {name} differ from the uncompiled model's")
    has_masks = not torch.allclose(outcome(eager, model, images)["logits"], expected["logits"])
    if has_masks and torch.allclose(outcome(fast, model, images)["logits"], third["logits"]):
        raise RuntimeError("it repeats its masks")
    return fast


def _check_activations_fit(model: nn.Module, data: ImageSet, batch_size: int) -> None:
    """Beyond the paper's sizes on a CPU, adds up what one image keeps for the backward pass."""
    is_large = batch_size * data.pixels > 64 * 32 * 32 or models.count_parameters(model) > 2e6
    if data.device.type != "cpu" or not is_large:
        return
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.grad_fn and tensor.shape[:1] == (1,):  # not a weight
            sizes[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model.eval()(torch.zeros(1, *data.summary.shape))  # in evaluation, it changes nothing
    remedy = "lower --batch-size or --image-size, or take a smaller model"
    devices.check_memory(batch_size * sum(sizes.values()), "a batch's activations", remedy)
