"""A run's three files: config.json, log.csv and checkpoint.pt. docs/usage.md gives the format."""

import csv
import io
import json
import os
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dropout import Scheme
from harness.datasets import Summary

FORMAT = 1
# The settings that version 0.1.0 did not record. A new setting needs no entry here.
UNRECORDED = {"growth_rate": 12, "weight_decay": 1e-4, "test_set": None, "validate": False}


class Epoch(NamedTuple):
    """A row of log.csv. Errors are in %."""

    epoch: int
    lr: float
    train_loss: float
    train_error: float
    test_loss: float
    test_error: float
    train_seconds: float


@dataclass
class Final:
    test_error: float
    train_error_masks_off: float
    test_error_reestimated: float


@dataclass
class Machine:
    device: str
    precision: str
    torch: str
    python: str
    code: str | None = None  # our version, and a digest of the four files that define a run
    epochs: list[int] = field(default_factory=list, compare=False)  # the first and the last


@dataclass
class Config:
    settings: dict[str, Any]  # the fields of `train.Settings`
    data: Summary
    parameters: int
    machines: list[Machine]
    final: Final | None = None


class Checkpoint(NamedTuple):
    """It holds the log and the configuration too, so a kill cannot leave them at odds for good."""

    model: dict[str, Tensor]
    optimizer: dict[str, dict[str, Tensor]]  # by parameter name
    log: list[Epoch]
    config: Config


def _decode(text: bytes | str) -> Config:
    stored = json.loads(text)
    if stored["format"] > FORMAT:
        raise ValueError(f"its format, {stored['format']}, is of a newer version")
    settings = UNRECORDED | stored["settings"]
    if settings["dropout"]:
        settings["dropout"] = Scheme(**settings["dropout"])
    stored["data"].setdefault("held_out", "validation" if settings["validate"] else "test")
    machines = [Machine(**machine) for machine in stored["machines"]]
    final = Final(**stored["final"]) if "final" in stored else None
    return Config(settings, Summary(**stored["data"]), stored["parameters"], machines, final)


def _encode(config: Config) -> str:
    stored = {"format": FORMAT} | asdict(config)
    if config.final is None:
        del stored["final"]
    return json.dumps(stored, indent=1) + "\n"


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    try:
        return _decode(path.read_bytes())
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged, or needs other code: {error}") from error


def rounded(numbers: Iterable[float]) -> str:
    """As log.csv has them."""
    return ",".join(f"{number:.6g}" for number in numbers)


def read_log(folder: Path) -> list[Epoch]:
    """In the order of the epochs, however a spreadsheet has sorted the rows."""
    path = folder / "log.csv"
    log = []
    try:
        for row in csv.DictReader(path.read_text("utf-8-sig").splitlines()):
            epoch, *numbers = (float(row[column]) for column in Epoch._fields)
            log.append(Epoch(int(epoch), *numbers))
    except (ValueError, KeyError, TypeError) as error:
        columns = ",".join(Epoch._fields)
        raise ValueError(f"{path} is damaged: it needs numbers under {columns}") from error
    return sorted(log)


def write_records(folder: Path, log: list[Epoch], config: Config) -> None:
    if log:
        lines = [",".join(Epoch._fields), *map(rounded, log)]
        _replace(folder / "log.csv", ("\n".join(lines) + "\n").encode())
    _replace(folder / "config.json", _encode(config).encode())


def read_checkpoint(folder: Path, config: Config) -> Checkpoint:
    """Refuses one that the folder's other two files do not describe."""
    path = folder / "checkpoint.pt"
    if not path.exists():
        raise ValueError(f"{folder} has no weights: checkpoint.pt is missing")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums
            if archive.testzip():
                raise ValueError("wrong checksum")
        stored = torch.load(path, map_location="cpu", weights_only=True)
        log = [Epoch(**row) for row in stored["log"]]
        # Before version 0.3.0, it had only the momentum, and no configuration.
        momentum = {name: {"momentum_buffer": value} for name, value in stored["momentum"].items()}
        own = _decode(stored["config"]) if "config" in stored else config
        checkpoint = Checkpoint(stored["model"], stored.get("optimizer", momentum), log, own)
    except Exception as error:  # a damaged file can raise nearly anything
        raise ValueError(f"{path} is damaged") from error

    if own.settings != config.settings or own.data.fingerprint != config.data.fingerprint:
        raise ValueError(f"{path} is of another run than config.json describes")
    if config.final and len(log) != config.settings["epochs"]:
        raise ValueError(f"{path} is of epoch {len(log)}, but config.json is of a finished run")
    logged = {}
    with suppress(ValueError, OSError):  # a lost or damaged log is no evidence
        logged = {row.epoch: row for row in read_log(folder)}
    if any(rounded(row) != rounded(logged.get(row.epoch, row)) for row in log):
        raise ValueError(f"{path} is of another run than log.csv records")
    return checkpoint


def write_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    stored = checkpoint._asdict()
    stored["log"] = [row._asdict() for row in checkpoint.log]
    stored["config"] = _encode(checkpoint.config)
    states = checkpoint.optimizer.items()  # the same tensors again, which take no more space
    stored["momentum"] = {name: state.get("momentum_buffer") for name, state in states}
    content = io.BytesIO()
    torch.save(stored, content)
    _replace(folder / "checkpoint.pt", content.getvalue())


def _replace(path: Path, content: bytes) -> None:
    """After a kill or a full disk, `path` is the whole old file or the whole new one."""
    part = Path(f"{path}.part")
    try:
        with part.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        part.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from error
    finally:
        part.unlink(missing_ok=True)
