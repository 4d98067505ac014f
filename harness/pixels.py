"""Image files and arrays as 8-bit pixels of one size."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torchvision.datasets.folder import IMG_EXTENSIONS

# HEIC is listed so that such a file is named as unreadable, not passed over.
EXTENSIONS = (*IMG_EXTENSIONS, ".gif", ".jfif", ".avif", ".heic", ".heif")
FORMATS = ("PNG", "JPEG", "BMP", "PPM", "TIFF", "WEBP", "GIF", "AVIF")  # not EPS: it is a program
OVERSHOOT = 0.1  # the share of a scale by which resampling may leave it
SCALING = "read as {}..{}: clip stray pixels, and scale all splits to 0..1 or 0..255"
type Size = tuple[int, int]  # width, height
type Scale = tuple[int, int]  # the stored values that become black and white


def _holds(scale: Scale, low: float, high: float, overshoot: float = OVERSHOOT) -> bool:
    black, white = scale
    slack = (white - black) * overshoot
    return black - slack <= low and high <= white + slack


def choose_scale(arrays: Iterable[np.ndarray], overshoot: float = OVERSHOOT) -> Scale:
    """The first that holds them: 0..1, -1..1, or 0 to the largest number of 8 or more bits."""
    ranges = np.array([(values.min(), values.max()) for values in arrays], float)
    low, high = ranges.min(), ranges.max()
    scales = [(0, 1), (-1, 1), (0, 255)]
    if 255 < high < math.inf:
        scales.append((0, 2 ** math.ceil(math.log2(high + 1)) - 1))
    for scale in scales:
        if _holds(scale, low, high, overshoot):
            return scale
    raise ValueError(f"the pixels run from {low:g} to {high:g}: scale them to 0..1 or 0..255")


def to_bytes(values: np.ndarray, scale: Scale | None, origin: str) -> np.ndarray:
    if scale is None:  # a run that recorded none; it resumes only if this rule stays as it is
        scale = choose_scale([values], overshoot=0.02)
        if scale[1] > 255:
            scale = 0, 65535
    black, white = scale
    if not _holds(scale, float(values.min()), float(values.max())):
        raise ValueError(f"scale the pixels of {origin} to the run's {black}..{white}")
    out = np.empty(values.shape, np.uint8)
    for start in range(0, len(values), 256):  # in parts, to need little memory
        part = (values[start : start + 256].astype(np.float32) - black) * (255 / (white - black))
        out[start : start + 256] = part.round().clip(0, 255)
    return out


def loses_contrast(before: Any, after: Any) -> bool:
    """Whether a conversion left an image blank, or with few levels and a quarter of its own."""
    levels = np.bincount(np.ravel(after)).nonzero()[0]
    if np.ptp(levels) <= 1:
        return len(np.unique(before)) > 1
    return len(levels) <= 32 and len(np.unique(before)) >= 4 * len(levels)


def check_losses(losses: int, images: int, origin: str, cause: str) -> None:
    if 2 * losses > images:
        raise ValueError(f"most images of {origin} are blank or lose their contrast when {cause}")


def _open(path: Any) -> Image.Image:
    """The picture, upright."""
    try:
        with Image.open(path, formats=FORMATS) as file:
            file.info["has 16 bits"] = re.search(";16[BLN]|, 65535\\)", str(file.tile))
            return ImageOps.exif_transpose(file)
    except Exception as error:  # a damaged file can raise nearly anything
        remedy = "Save it again as PNG or JPEG, or remove it"
        raise ValueError(f"cannot read the image {path} ({error}). {remedy}") from error


def _is_deep(image: Image.Image) -> bool:
    """Whether it has more than 8 bits per value. `convert` would clip those at 255."""
    return image.mode.startswith(("I", "F"))


def _to_rgb(image: Image.Image, scale: Scale | None, path: Any) -> tuple[Image.Image, str | None]:
    """The picture in 8-bit RGB and, if that costs its contrast, the cause."""
    before: Any = None
    if _is_deep(image):
        if scale is None and image.mode.startswith("I;16"):
            scale = 0, 65535
        before, cause = np.asarray(image), SCALING.format(*scale or (0, 255))
        image = Image.fromarray(to_bytes(before, scale, path))
    elif image.info["has 16 bits"]:  # in colour, where Pillow has dropped the lower 8
        before, cause = range(256), "cut from 16-bit colour to 8: save them as arrays in an .npz"
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if before is None:
            before, cause = image.getchannel("A"), "put on white: save them with a background"
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    image = image.convert("RGB")
    return image, cause if before is not None and loses_contrast(before, image) else None


def _fit(image: Image.Image, size: Size) -> np.ndarray:
    """Scaled to cover `size`, and cropped at the centre."""
    return np.asarray(image if image.size == size else ImageOps.fit(image, size))


def read_files(
    paths: list, size: Size, scale: Scale | None, is_new: bool
) -> tuple[np.ndarray, Scale | None]:
    """uint8 (N, H, W, 3), and the scale of the files with more than 8 bits. A new run picks it."""
    out = np.empty((len(paths), size[1], size[0], 3), np.uint8)
    files, losses = Counter(map(os.path.dirname, paths)), Counter[str]()  # in each class's folder
    for number, path in enumerate(paths):
        image = _open(path)
        if is_new and scale is None and _is_deep(image):
            scale = choose_scale(map(np.asarray, filter(_is_deep, map(_open, paths))))
        image, cause = _to_rgb(image, scale, path)
        if is_new and cause:
            folder = os.path.dirname(path)
            losses[folder] += 1
            check_losses(losses[folder], files[folder], folder, cause)
        out[number] = _fit(image, size)
    return out, scale


def resize(images: np.ndarray, size: Size) -> np.ndarray:
    """uint8 (N, H, W, C) at this size."""
    if images.shape[1:3] == (size[1], size[0]):
        return np.ascontiguousarray(images)
    out = np.empty((len(images), size[1], size[0], 3), np.uint8)
    for number, image in enumerate(images):
        out[number] = _fit(Image.fromarray(image.squeeze()).convert("RGB"), size)
    return out


def usual_size(paths: np.ndarray) -> Size:
    """The size that most files have, judged from up to 25; failing that, the paper's."""
    sizes = Counter(_open(path).size for path in paths[:: len(paths) // 25 + 1])
    size, count = sizes.most_common(1)[0]
    return size if 2 * count > sizes.total() else (32, 32)
