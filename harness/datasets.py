"""Data sets as tensors on the device, and the paper's augmentation there."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from harness import arrays, cifar, imagefolders, pixels
from harness.console import progress_bar
from harness.devices import check_memory
from harness.flags import Settings
from harness.splits import Files, Split, Splits, choose

BUILT_IN = ("cifar10", "cifar100", "digits")
DIGITS = Path(__file__).parent / "uci_digits/digits.npz"
type Batch = tuple[Tensor, Tensor]  # normalised images (N, C, H, W), and labels (N,)


@dataclass
class Summary:
    """What a run folder keeps about its images."""

    fingerprint: str
    train_images: int
    test_images: int
    shape: list[int]  # channels, height, width
    classes: list[str]
    mean: list[float]  # of each channel, on a scale of 0 to 255
    std: list[float]
    scale: pixels.Scale | None = None
    held_out: str = "test"  # or "validation": what the scored images are called


class ImageSet:
    """Training and test images, held as uint8 (N, H, W, C), with their labels."""

    def __init__(
        self, train: Split, test: Split, classes: list[str], device: torch.device, flip: bool
    ) -> None:
        number = {name: label for label, name in enumerate(classes)}
        train_labels = np.array([number[name] for name in train.labels.tolist()], "<i8")
        test_labels = np.array([number[name] for name in test.labels.tolist()], "<i8")
        digest = hashlib.sha256()
        for array in train.images, test.images, train_labels, test_labels:
            digest.update(repr(array.shape).encode())
            digest.update(array.data)
        _, height, width, channels = train.images.shape
        mean, std = _channel_statistics(torch.from_numpy(train.images))
        counts, shape = (len(train_labels), len(test_labels)), [channels, height, width]
        self.summary = Summary(digest.hexdigest()[:16], *counts, shape, classes, mean, std)
        self.train_images = torch.from_numpy(train.images).to(device)
        self.test_images = torch.from_numpy(test.images).to(device)
        self.train_labels = torch.from_numpy(train_labels).to(device)
        self.test_labels = torch.from_numpy(test_labels).to(device)
        self.mean, self.std = torch.tensor([mean, std], device=device)
        self.device = device
        self.flip = flip
        self.pixels = height * width

    def augmented_batches(self, batch_size: int) -> Iterator[Batch]:
        """One epoch. All of its random choices are drawn before the first batch."""
        count, height, width, _ = self.train_images.shape
        down = torch.randint(-(height // 8), height // 8 + 1, (count,))  # up to 4 on CIFAR
        right = torch.randint(-(width // 8), width // 8 + 1, (count,))
        order = torch.randperm(count)
        flip = torch.randint(2, (count,)) * self.flip
        plan = torch.stack([order, down, right, flip]).to(self.device)
        # BatchNorm may be unable to train on a lone last image, so that joins the batch before.
        starts = list(range(batch_size, count if batch_size == 1 else count - 1, batch_size))
        for batch in progress_bar(plan.tensor_split(starts, dim=1)):
            yield self.augment(*batch)

    def augment(self, index: Tensor, down: Tensor, right: Tensor, flip: Tensor) -> Batch:
        """Normalise, flip, pad with zeros and crop, by looking up where each pixel comes from."""
        _, height, width, _ = self.train_images.shape
        rows = torch.arange(height, device=self.device) - down[:, None]  # (N, H)
        columns = torch.arange(width, device=self.device) - right[:, None]  # (N, W)
        columns = torch.where(flip[:, None] == 1, width - 1 - columns, columns)
        rows, columns = rows[:, :, None], columns[:, None, :]  # together, (N, H, W)
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        images = self.train_images[index[:, None, None], rows % height, columns % width]
        images = normalise(images, self.mean, self.std)
        return images * inside[:, None], self.train_labels[index]

    def test_batches(self) -> Iterator[Batch]:
        return self._in_order(self.test_images, self.test_labels)

    def unaugmented_batches(self) -> Iterator[Batch]:
        return self._in_order(self.train_images, self.train_labels)

    def _in_order(self, images: Tensor, labels: Tensor) -> Iterator[Batch]:
        cifar_images = 64 if self.device.type == "cpu" else 512
        size = max(1, cifar_images * 32 * 32 // self.pixels)
        for some_images, some_labels in zip(images.split(size), labels.split(size), strict=True):
            yield normalise(some_images, self.mean, self.std), some_labels


def normalise(images: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """uint8 (N, H, W, C) to the model's input, (N, C, H, W)."""
    return ((images - mean) / std).permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)


def _channel_statistics(images: Tensor) -> tuple[list[float], list[float]]:
    """From histograms, so that no float copy of the set is made."""
    counts = torch.zeros(images.shape[3], 256, dtype=torch.float64)
    for part in images.split(1000):
        counts += torch.stack([plane.flatten().bincount(minlength=256) for plane in part.unbind(3)])
    share = counts / counts.sum(1, keepdim=True)
    levels = torch.arange(256)
    mean = (share * levels).sum(1)
    variance = (share * (levels - mean[:, None]).square()).sum(1)
    std = variance.sqrt().clamp(min=1)
    return mean.round(decimals=3).tolist(), std.round(decimals=3).tolist()


def _find(settings: Settings, data_dir: Path, scale: pixels.Scale | None, is_new: bool) -> Splits:
    name, path = settings.dataset, Path(settings.dataset)
    if name not in BUILT_IN and path.is_dir():
        return imagefolders.read(path, Path(settings.test_set) if settings.test_set else None)
    if name not in BUILT_IN and not path.exists():
        raise ValueError(f"there is no {name!r}: name a folder, an .npz or {', '.join(BUILT_IN)}")
    if settings.test_set:
        raise ValueError(f"--test-set goes with a folder of images: leave it out for {name}")
    if name in BUILT_IN and path.is_dir():
        print(f"This is the built-in {name}. For the folder of that name, pass --dataset ./{name}")
    if name in cifar.CIFARS:
        return cifar.read(name, data_dir)
    return arrays.read(DIGITS if name == "digits" else path, scale, is_new)


def load(
    settings: Settings, data_dir: Path, device: torch.device, begun: Summary | None = None
) -> ImageSet:
    """A run that has `begun` keeps its pixel scale."""
    scale, is_new = begun.scale if begun else None, begun is None
    found = _find(settings, data_dir, scale, is_new)
    train, test, classes = choose(found, settings)
    width, height = size = _size(train, settings.image_size)
    needed = (len(train.labels) + len(test.labels)) * width * height * 3
    check_memory(needed, "the images", "lower --image-size or --train-size")
    if isinstance(train, Files):
        images, found.scale = pixels.read_files([*train.images, *test.images], size, scale, is_new)
        parts = np.split(images, [len(train.labels)])
    else:
        parts = [pixels.resize(split.images, size) for split in (train, test)]
    is_grey = all((x == x[..., :1]).all() for part in parts if part.shape[3] > 1 for x in part)
    channels = 1 if is_grey else 3
    parts = [x if x.shape[3] == channels else x[..., :1].repeat(channels, 3) for x in parts]
    train = Split(parts[0], train.labels, train.origin)
    test = Split(parts[1], test.labels, test.origin)

    flip = not settings.no_flip and settings.dataset != "digits"  # a mirrored 2 is not a 2
    data = ImageSet(train, test, classes, device, flip)
    data.summary.scale = found.scale
    if settings.validate or (found.val and not found.test):
        data.summary.held_out = "validation"
    _describe(settings.dataset, data, train, test, found.passed_over)
    return data


def _describe(name: str, data: ImageSet, train: Split, test: Split, passed_over: Counter) -> None:
    summary, held_out = data.summary, data.summary.held_out
    first_classes = ", ".join(summary.classes[:5]) + (", ..." if summary.classes[5:] else "")
    print(f"{name}: {len(summary.classes)} classes ({first_classes})")
    print(f"  training: {summary.train_images:,} images from {train.origin}")
    print(f"  {held_out}: {summary.test_images:,} images from {test.origin}")
    trained_on = {hash(image.tobytes()) for image in train.images}
    copies = sum(hash(image.tobytes()) in trained_on for image in test.images)
    print(f"  {copies:,} of {len(test.images):,} {held_out} images are also training images")
    if passed_over:
        places = [f"{count:,} in {place}" for place, count in passed_over.most_common(3)]
        print(f"  {passed_over.total():,} files were passed over; most: {', '.join(places)}")
    channels, height, width = summary.shape
    black, white = summary.scale or (0, 255)
    flips = "flipped at random" if data.flip else "never flipped"
    print(f"  as {width}x{height}x{channels}, with {black} as black and {white} as white, {flips}")


def _size(train: Split, side: int | None) -> pixels.Size:
    if side:
        width, height = side, side
    elif isinstance(train, Files):
        width, height = pixels.usual_size(train.images)
    else:
        _, height, width, _ = train.images.shape
    if min(width, height) < 8:
        raise ValueError(f"{width}x{height} is too small: pass an --image-size of 8 or more")
    if not side and width * height > 128 * 128:  # the networks are made for 32x32
        raise ValueError(f"{width}x{height} is too large: scale it down with --image-size 32")
    return width, height
