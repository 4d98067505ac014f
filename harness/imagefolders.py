"""Finds the splits and classes of a user's image folder.

A class is a folder of images. A split is a folder of classes. A data set is one split, or a
folder of splits with "train", "test" or "val" at the start of a word in their names. A folder
that holds nothing but one folder stands for that folder.
"""

import os
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from harness.cifar import HINT
from harness.pixels import EXTENSIONS
from harness.splits import Files, Split, Splits

LITTER = (".", "__MACOSX", "__pycache__", "$RECYCLE.BIN", "System Volume Information", "@eaDir")
OUR_OUTPUT = ("report.md", "granularity.png")  # marks the folders of the report and the figures
SKETCH = """. Expected:
  FOLDER/CLASS/*.png, or
  FOLDER/train/CLASS/*.png with FOLDER/test/CLASS/*.png or FOLDER/val/CLASS/*.png"""


@dataclass
class Folder:
    name: str  # of the outermost wrapper
    path: Path  # of the innermost
    images: list[str]
    folders: list[Self]  # those with an image somewhere below

    @property
    def role(self) -> str | None:
        words = re.findall("[A-Z]?[a-z]+|[A-Z]+", self.name)
        for role in "train", "test", "val":
            if any(word.lower().startswith(role) for word in words):
                return role
        return None


def read(path: Path, test_set: Path | None) -> Splits:
    files: list[str] = []  # all that are met, images or not
    root = _scan_root(path, files)
    if any(folder.role == "train" and folder.folders for folder in root.folders):
        found = _named_splits(root, needs_test=test_set is None)
    else:
        roles = [folder.role for folder in root.folders if folder.role]
        if "train" in roles and len(set(roles)) > 1 and 2 * len(roles) >= len(root.folders):
            raise ValueError(f"{root.path} has splits with no class folders in them{SKETCH}")
        found = Splits(_split(root))
    if test_set:
        found.test = _split(_scan_root(test_set, files))
        if os.path.samefile(found.test.origin, found.train.origin):
            raise ValueError(f"--test-set is the training folder, {test_set}: name another")
    used = {file for s in (found.train, found.test, found.val) if s for file in s.images}
    found.passed_over.update(os.path.dirname(file) for file in files if file not in used)
    return found


def _named_splits(root: Folder, needs_test: bool) -> Splits:
    splits: dict[str, Split] = {}
    for role in ("train", "test", "val") if needs_test else ("train", "val"):
        folders = [folder for folder in root.folders if folder.role == role]
        if role != "train":  # images in no class folder have no labels, and cannot be scored
            classes = set(splits["train"].labels)
            folders = [f for f in folders if f.folders or _normal(f.path.name) in classes]
        if len(folders) > 1:
            names = " and ".join(folder.name for folder in folders)
            raise ValueError(f"{root.path} has {names}: name two with --dataset and --test-set")
        if folders:
            splits[role] = _split(folders[0])
    for folder in root.folders:
        if needs_test and len(splits) == 1 and folder.folders and not folder.role:
            raise ValueError(f"is {folder.path} the test set? Name it with --test-set, or move it")
    return Splits(splits["train"], splits.get("test"), splits.get("val"))


def _split(split: Folder) -> Split:
    if not split.folders:  # a split of one class looks like a wrapper around that class
        lone_class = Folder(_normal(split.path.name), split.path, split.images, [])
        split = Folder(split.name, split.path.parent, [], [lone_class])
    if split.images:
        raise ValueError(f"{split.images[0]} is in no class folder: move it{SKETCH}")
    for folder in split.folders:
        if folder.folders:
            remedy = "If it is the data set, pass it as --dataset; if not, move or flatten it"
            raise ValueError(f"{folder.path} is not a class: it holds folders. {remedy}{SKETCH}")
    images = [image for folder in split.folders for image in folder.images]
    labels = [folder.name for folder in split.folders for _ in folder.images]
    return Files(np.array(images, object), np.array(labels), str(split.path))


def _scan_root(path: Path, files: list[str]) -> Folder:
    root = _scan(path, files, above=[])
    if not root.folders:
        raise ValueError(f"{root.path} has one class only, or no class folders. {HINT}{SKETCH}")
    return root


def _scan(path: Path, files: list[str], above: list[Path]) -> Folder:
    """In an order that is the same on every system."""
    target = path.resolve()
    if target in above:
        raise ValueError(f"{path} links to a folder that holds it: remove the link")
    folder = Folder(_normal(path.name), path, [], [])
    for entry in sorted(os.scandir(path), key=lambda entry: _normal(entry.name)):
        if entry.name.startswith(LITTER):
            continue
        if entry.is_symlink() and not os.path.exists(entry):
            raise ValueError(f"{entry.path} is a broken link: mend or remove it")
        if entry.is_dir():
            inner = _scan(Path(entry.path), files, [*above, target])
            is_ours = any(Path(entry, name).exists() for name in OUR_OUTPUT)
            if (inner.images or inner.folders) and not is_ours:
                folder.folders.append(inner)
            continue
        files.append(entry.path)
        if entry.name.lower().endswith(EXTENSIONS):
            folder.images.append(entry.path)
    if not folder.images and len(folder.folders) == 1:
        inner = folder.folders[0]
        return Folder(folder.name, inner.path, inner.images, inner.folders)
    return folder


def _normal(name: str) -> str:
    """macOS and Linux may spell the same accent differently."""
    return unicodedata.normalize("NFC", name)
