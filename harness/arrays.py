"""Reads a user's .npz file."""

import re
import unicodedata
import zipfile
import zlib
from pathlib import Path

import numpy as np

from harness import pixels
from harness.cifar import HINT
from harness.devices import check_memory
from harness.pixels import Scale
from harness.splits import Split, Splits

NAMES = [("x_{}", "y_{}"), ("{}_x", "{}_y"), ("{}_images", "{}_labels")]
SAVE = "save it with np.savez(file, x_train=..., y_train=..., x_test=..., y_test=...)"


def read(path: Path, scale: Scale | None, is_new: bool) -> Splits:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not an .npz file: unpack an archive first, or {SAVE}. {HINT}")
    try:
        with np.load(path, allow_pickle=False) as file:
            keys = _find_keys(list(file))
            size = sum(entry.file_size for entry in file.zip.infolist())
            check_memory(size, "the arrays", "save fewer or smaller images, as uint8")
            splits = {role: _split(file[x], file[y], x, y) for role, (x, y) in keys.items()}
        scale = _to_bytes(list(splits.values()), scale, is_new)
    except (EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged ({error}): copy or save it again") from error
    except ValueError as error:
        objects = "it holds Python objects; save labels with .astype(str)"
        cause = objects if "allow_pickle" in str(error) else error
        raise ValueError(f"cannot use {path}: {cause}") from error
    return Splits(splits["train"], splits.get("test"), splits.get("val"), scale=scale)


def _find_keys(stored: list[str]) -> dict[str, tuple[str, str]]:
    """The names of each split's images and labels."""
    spelling = {re.sub("valid(ation)?", "val", key.lower()): key for key in stored}
    keys = {}
    for role in "train", "test", "val":
        for images, labels in NAMES:
            x, y = images.format(role), labels.format(role)
            if x in spelling and y not in spelling:
                raise ValueError(f"it has {spelling[x]} but no {y}: {SAVE}")
            if x in spelling:
                keys[role] = spelling[x], spelling[y]
    if "train" not in keys or len(keys) < 2:
        raise ValueError(f"it has {', '.join(stored[:6])}: unpack an archive first, or {SAVE}")
    return keys


def _split(x: np.ndarray, y: np.ndarray, x_key: str, y_key: str) -> Split:
    stored_shape = x.shape
    if x.ndim == 3:
        x = x[..., None]
    elif x.ndim == 4 and x.shape[3] > 4:
        x = x.transpose(0, 2, 3, 1)
    if x.ndim != 4 or x.shape[3] not in (1, 3, 4) or x.dtype.kind not in "buif" or not x.size:
        wanted = "numbers of shape (N, H, W), or with 1 or 3 channels"
        raise ValueError(f"{x_key} is {x.dtype} of shape {stored_shape}: make it {wanted}")
    if x.shape[3] == 4 and x[..., 3].min() != x[..., 3].max():
        raise ValueError(f"{x_key}'s fourth channel may be a band or transparency: save three")
    labels = _class_names(y, y_key)
    if len(x) != len(labels):
        raise ValueError(f"{x_key} has {len(x)} images and {y_key} {len(labels)} labels: {SAVE}")
    return Split(x[..., :3], labels, f"{x_key} and {y_key}")


def _class_names(y: np.ndarray, key: str) -> np.ndarray:
    if y.ndim == 2 and 1 in y.shape:
        y = y.ravel()
    elif y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():  # one-hot
        y = y.argmax(1)
    if y.ndim != 1:
        raise ValueError(f"{key} has shape {y.shape}: save one label per image")
    if y.dtype.kind == "f":
        if not (np.isfinite(y) & (y == y.round())).all():
            raise ValueError(f"{key} is not whole numbers: save one class for every image")
        y = y.astype(np.int64)
    texts = np.char.decode(y, "utf-8") if y.dtype.kind == "S" else y.astype(str)
    return np.array([unicodedata.normalize("NFC", text).strip() for text in texts.tolist()])


def _to_bytes(splits: list[Split], scale: Scale | None, is_new: bool) -> Scale | None:
    if all(split.images.dtype == np.uint8 for split in splits):
        return None
    if is_new:
        scale = pixels.choose_scale([split.images for split in splits])
    for split in splits:
        before, split.images = split.images, pixels.to_bytes(split.images, scale, split.origin)
        if scale and is_new:
            sample = range(0, len(before), len(before) // 200 + 1)
            losses = sum(pixels.loses_contrast(before[n], split.images[n]) for n in sample)
            pixels.check_losses(losses, len(sample), split.origin, pixels.SCALING.format(*scale))
    return scale
