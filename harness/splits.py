"""What a reader finds in a data set, and which of those images a run uses."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from harness.flags import Settings
from harness.pixels import Scale


@dataclass
class Split:
    images: np.ndarray  # uint8 (N, H, W, C)
    labels: np.ndarray  # the N class names
    origin: str  # the folder or arrays that it came from

    def take(self, chosen: np.ndarray, origin: str) -> Self:
        return replace(self, images=self.images[chosen], labels=self.labels[chosen], origin=origin)


class Files(Split):
    """A split that is not read yet: its images are N paths."""


@dataclass
class Splits:
    train: Split
    test: Split | None = None
    val: Split | None = None
    classes: list[str] | None = None  # if the data set has an order of its own
    scale: Scale | None = None  # that of arrays which were not bytes
    passed_over: Counter[str] = field(default_factory=Counter)  # the unused files of each folder


def choose(found: Splits, settings: Settings) -> tuple[Split, Split, list[str]]:
    """The images to train on, the images to score on, and the class names."""
    train = found.train
    classes = found.classes or np.unique(train.labels).tolist()
    if not found.classes and all(name.removeprefix("-").isdecimal() for name in classes):
        classes.sort(key=int)  # 9 before 10
    if len(classes) < 2:
        raise ValueError(f"{train.origin} has only one class, {classes[0]!r}: give it two or more")

    scored = found.test or found.val
    if scored is None:
        train, scored = _hold_out(train, 5, "a fifth")
    if settings.validate and found.val:
        scored = found.val
    elif settings.validate:
        train, scored = _hold_out(train, 10, "a tenth")
    if unknown := np.setdiff1d(scored.labels, classes).tolist():
        raise ValueError(f"class {unknown[0]!r} of {scored.origin} has no training images")
    return _first(train, settings.train_size), _first(scored, settings.test_size), classes


def _hold_out(split: Split, parts: int, share: str) -> tuple[Split, Split]:
    """The rest, and one in `parts` of each class: the same images for every --seed."""
    random = np.random.RandomState(0)
    held = np.zeros(len(split.labels), bool)
    for members in _by_class(split):
        count = (len(members) + parts - 2) // parts  # a class of two or more gives at least one
        held[random.permutation(members)[:count]] = True
    if not held.any():
        raise ValueError(f"{split.origin} has too few images to hold some out: add more")
    rest = split.take(~held, f"the rest of {split.origin}")
    return rest, split.take(held, f"{share} of {split.origin}")


def _first(split: Split, count: int | None) -> Split:
    """The first images of each class, with the classes in the proportions of the whole."""
    if count is None:
        return split
    if count > len(split.labels):
        raise ValueError(f"{split.origin} has {len(split.labels)} images, not {count}")
    place = np.empty(len(split.labels))  # within its class, from 0 to 1
    for members in _by_class(split):
        place[members] = np.arange(len(members)) / len(members)
    earliest = place.argsort(kind="stable")[:count]
    return split.take(np.sort(earliest), split.origin)


def _by_class(split: Split) -> list[np.ndarray]:
    """The indices of each class's images."""
    _, sizes = np.unique(split.labels, return_counts=True)
    return np.split(split.labels.argsort(kind="stable"), sizes.cumsum()[:-1])
