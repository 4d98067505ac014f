"""Reads the run folders below a root, and sorts them into runs that may be compared."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path

from dropout import ARMS
from harness import storage
from harness.datasets import BUILT_IN
from harness.flags import arm_name, changes
from harness.storage import rounded
from study import paper
from train import Settings


class Result:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        self.config = config = storage.read_config(folder)
        self.settings = Settings(**config.settings)
        if (folder / "log.csv").exists():
            self.log = storage.read_log(folder)
        else:
            self.log = storage.read_checkpoint(folder, config).log
        self.rates = [row.lr for row in self.log]
        self.arm = arm_name(self.settings.dropout)
        if {machine.precision for machine in config.machines} == {"fp32 plain"}:
            self.arm += ", plain"
        self.machines = {
            f"{m.device}, {m.precision}, torch {m.torch}" + (f", code {m.code}" if m.code else "")
            for m in config.machines
        }
        self.scores: dict[str, float] = {}  # empty until the run is finished
        if config.final:
            if [row.epoch for row in self.log] != list(range(1, self.settings.epochs + 1)):
                raise ValueError("log.csv does not have each epoch once")
            self.scores = {"train_error": self.log[-1].train_error} | asdict(config.final)

    def is_papers(self) -> bool:
        """A data set named cifar10 or cifar100 has passed the official MD5 sums."""
        return (
            replace(self.settings, seed=0) in paper.EXPERIMENTS["all"]
            and self.config.parameters in paper.PARAMETERS[self.settings.model]
            and (self.settings.batch_size, self.settings.weight_decay) == (64, 1e-4)
            and rounded(self.rates) == rounded(paper.rates(self.settings.model))
        )


type Seeds = dict[int, Result]  # the runs of one arm, by their seed


class Setup:
    """Finished runs that differ only in their dropout, seed and precision."""

    def __init__(self, example: Result, others: Iterable[Setup]) -> None:
        self.example = example
        self.arms: dict[str, Seeds] = {}
        settings, data = example.settings, example.config.data
        title = f"{settings.model} on {Path(settings.dataset).name or settings.dataset}, "
        title += f"{data.train_images:,} images at {data.shape[2]}x{data.shape[1]}, "
        title += f"{settings.epochs} epochs"
        for key, value in _recipe(settings):
            title += f", {key}" if value is True else f", {key} {value}"
        if data.held_out == "validation":
            title += ", validation"
        self.name = re.sub(r"[^0-9a-z]+", "-", title.lower().replace(",", ""))[:150]
        # Other pixels, rates or parameters can hide behind the same words.
        number = 1 + sum(other.name == self.name for other in others)
        self.title = printable(title if number == 1 else f"{title} ({number})")
        self.file_name = f"{self.name}.png" if number == 1 else f"{self.name}.{number}.png"


def _recipe(settings: Settings) -> list[tuple[str, object]]:
    """Where it differs from the paper's, apart from its length and its choice of images."""
    said_otherwise = "epochs", "train_size", "test_size", "image_size", "validate", "test_set"
    return [(key, value) for key, value in changes(settings).items() if key not in said_otherwise]


def printable(text: str) -> str:
    """A file's name need not be valid text."""
    return text.encode(errors="backslashreplace").decode()


def read_all(root: Path) -> tuple[list[Result], dict[str, str]]:
    """The runs below `root`, and the reason for each folder that cannot be read."""
    results, unreadable = [], {}
    for folder in _run_folders(root, seen=set()):
        name = folder.relative_to(root).as_posix()
        try:
            results.append(Result(folder, name))
        except (ValueError, TypeError, OSError) as error:
            unreadable[name] = str(error)
    return results, unreadable


def _run_folders(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links, each once. A broken link is passed on, to be named as unreadable."""
    if folder.is_symlink() and not folder.exists():
        yield folder
    elif folder.is_dir() and folder.resolve() not in seen:
        seen.add(folder.resolve())
        if (folder / "config.json").exists():
            yield folder
        for inner in sorted(folder.iterdir()):
            yield from _run_folders(inner, seen)


def group(results: list[Result]) -> tuple[list[Setup], dict[str, str]]:
    """The setups, from the largest down, and why each of the other runs does not count."""
    setups: dict[object, Setup] = {}
    left_out = {}
    for result in sorted(results, key=_order):
        settings, data = result.settings, result.config.data
        if not result.scores:
            left_out[result.name] = f"unfinished, {len(result.log)} of {settings.epochs} epochs"
            continue
        # The fingerprint stands for the images, however their path and sizes were spelled.
        dataset = settings.dataset if settings.dataset in BUILT_IN else ""
        images = dataset, data.fingerprint, data.held_out
        network = settings.model, result.config.parameters
        key = images, network, rounded(result.rates), *_recipe(settings)
        if key not in setups:
            setups[key] = Setup(result, setups.values())
        first = setups[key].arms.setdefault(result.arm, {}).setdefault(settings.seed, result)
        if first is not result:
            left_out[result.name] = f"the same settings and seed as {first.name}"
    return list(setups.values()), left_out


def _order(result: Result) -> tuple[int, int, str]:
    """The most work first. Then none, standard, specialized, and the other arms by name."""
    _, height, width = result.config.data.shape
    pixels = result.settings.epochs * result.config.data.train_images * height * width
    rank = [*ARMS, result.arm].index(result.arm)
    return -pixels * result.config.parameters, rank, result.arm
