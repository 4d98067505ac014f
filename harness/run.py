"""A run in its folder: one process at a time, resumed where it stopped, and never overwritten."""

import hashlib
import inspect
import math
import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn
from torch.optim import Optimizer

from harness import __version__, datasets, devices, models, storage
from harness.flags import Settings, arm_name
from harness.storage import Checkpoint, Config, Epoch, Final, Machine, rounded

ELSEWHERE = "Nothing was changed; choose another --out, or move this folder away"


class Run:
    """Reads what the folder holds, and refuses if that is damaged or another run."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.folder = folder
        self.identity = folder.stat()
        self.settings = settings
        self.begun: Checkpoint | None = None
        has_progress = (folder / "log.csv").exists() or (folder / "checkpoint.pt").exists()
        try:
            if has_progress or (folder / "config.json").exists():
                config = storage.read_config(folder)
                if has_progress or config.final:
                    self.begun = storage.read_checkpoint(folder, config)
                    self._check_is_this_run(self.begun)
        except (ValueError, OSError) as error:
            raise ValueError(f"{error}. {ELSEWHERE}") from error
        self.log = self.begun.log if self.begun else []
        self.epochs_done = len(self.log)  # when it was opened

    def _check_is_this_run(self, begun: Checkpoint) -> None:
        defaults = vars(type(self.settings)())  # for the settings that are newer than the run
        old, new = defaults | begun.config.settings, dict(vars(self.settings))
        old["dropout"], new["dropout"] = arm_name(old["dropout"]), arm_name(new["dropout"])
        if old["dataset"] not in datasets.BUILT_IN and new["dataset"] not in datasets.BUILT_IN:
            del old["dataset"], old["test_set"]  # files may move: `load_images` knows them
        changed = [f"{k} {old[k]}, not {new.get(k)}" for k in old if old[k] != new.get(k)]
        if changed:
            raise ValueError(f"{self.folder} holds a run with {'; '.join(changed)}")
        rates = self.settings.rates(begun.config.data.train_images)[: len(begun.log)]
        if rounded(rates) != rounded(row.lr for row in begun.log):
            raise ValueError(f"{self.folder} holds a run with other learning rates")

    def load_images(self, data_dir: Path, device: torch.device) -> datasets.ImageSet:
        """A run that has begun must meet the same images, on the same pixel scale."""
        old = self.begun.config.data if self.begun else None
        data = datasets.load(self.settings, data_dir, device, old)
        new = self.summary = data.summary
        if old and (old.fingerprint != new.fingerprint or old.classes != new.classes):
            raise ValueError(f"{self.folder} holds a run on other images. {ELSEWHERE}")
        return data

    def restore(self, model: nn.Module, optimizer: Optimizer, precision: str) -> None:
        """Give both the state of the last finished epoch, if there is one."""
        parameters = models.count_parameters(model)
        self.config = Config(dict(vars(self.settings)), self.summary, parameters, machines=[])
        if self.begun:
            self.config = replace(self.begun.config, data=self.summary)
            try:
                model.load_state_dict(self.begun.model)
            except RuntimeError as error:
                raise ValueError(f"{self.folder} has the checkpoint of another model") from error
            for name, parameter in model.named_parameters():
                for key, value in self.begun.optimizer.get(name, {}).items():
                    if value.shape == parameter.shape:  # fused SGD needs the parameter's layout
                        value = torch.empty_like(parameter).copy_(value)
                    optimizer.state[parameter][key] = value.to(parameter.device)
        device = devices.describe(next(model.parameters()).device)
        versions = str(torch.__version__), platform.python_version(), _code(self.settings)
        self.machine = Machine(device, precision, *versions)
        print(f"{self.folder}: {self.epochs_done} epochs done")
        print(f"  {parameters:,} parameters; {device}, {precision}")

    def save_epoch(self, model: nn.Module, optimizer: Optimizer, row: Epoch) -> None:
        weights = _on_cpu(model.state_dict())
        weights_are_finite = all(tensor.isfinite().all() for tensor in weights.values())
        if not (weights_are_finite and all(map(math.isfinite, row))):
            remedy = "which was not saved. Try a lower --lr, or --plain"
            raise ValueError(f"loss or weights became non-finite in epoch {row.epoch}, {remedy}")
        if not self.log:  # so that no checkpoint is ever without a config.json
            self._write()
        self.log.append(row)
        machines = self.config.machines
        if self.machine not in machines[-1:]:
            machines.append(replace(self.machine, epochs=[row.epoch, row.epoch]))
        machines[-1].epochs[1] = row.epoch
        state = {name: _on_cpu(optimizer.state[p]) for name, p in model.named_parameters()}
        self._write(Checkpoint(weights, state, self.log, self.config))

    def finish(self, final: Final) -> None:
        self.config.final = final
        self._write()

    def _write(self, checkpoint: Checkpoint | None = None) -> None:
        if not self.is_in_place():
            raise ValueError(f"{self.folder} was moved or deleted: pass its new place as --out")
        if checkpoint:
            storage.write_checkpoint(self.folder, checkpoint)
        storage.write_records(self.folder, self.log, self.config)

    def is_in_place(self) -> bool:
        """If the locked folder was moved, its old name may now be another run's."""
        return self.folder.exists() and os.path.samestat(self.folder.stat(), self.identity)


def _on_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    layout = torch.contiguous_format
    return {name: t.to("cpu", memory_format=layout, copy=True) for name, t in tensors.items()}


def _code(settings: Settings) -> str:
    digest = hashlib.sha256(Path(inspect.getfile(type(settings))).read_bytes())  # train.py
    for name in "schedules.py", "dropout.py", "densenet.py":
        digest.update(Path(__file__).parents[1].joinpath(name).read_bytes())
    return f"{__version__}+{digest.hexdigest()[:8]}"


def is_finished(folder: Path, settings: Settings, data_dir: Path) -> bool:
    """Whether the folder holds this very run, finished and whole. Takes no lock."""
    with suppress(ValueError, OSError):  # named under the lock, since "in use" must be said first
        if storage.read_config(folder).final:
            run = Run(folder, settings)
            if settings.dataset not in datasets.BUILT_IN:
                run.load_images(data_dir, torch.device("cpu"))
            return True
    return False


@contextmanager
def locked(folder: Path, settings: Settings) -> Iterator[Run]:
    """The system releases the lock however the process ends, if the file system has flock."""
    was_there = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = folder / ".lock"
    try:
        held = FileLock(lock).acquire(blocking=False)
    except Timeout:
        remedy = f"wait for it or, if you are sure that there is none, delete {lock}"
        raise ValueError(f"{folder} is in use by another process: {remedy}") from None
    with held:
        run = Run(folder, settings)
        try:
            yield run
        finally:
            if not was_there and run.is_in_place() and os.listdir(folder) == [lock.name]:
                shutil.rmtree(folder, ignore_errors=True)  # the run never started
