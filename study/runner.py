"""Trains many runs, each in a process of its own: one per GPU, or side by side on a CPU."""

import os
import signal
import sys
import time
from pathlib import Path
from subprocess import DEVNULL, Popen
from typing import NamedTuple

import psutil
import torch

import train
from harness import console, datasets, flags
from harness.run import is_finished
lazy from study import report

BYTES_PER_CPU_RUN = 2 * 10**9


class Job(NamedTuple):
    settings: train.Settings
    plain: bool
    data_dir: Path
    root: Path

    @property
    def folder(self) -> Path:
        return self.root / flags.run_name(self.settings, self.plain)

    def command(self, device: str | None) -> list[str]:
        words = [sys.executable, train.__file__, *flags.spell(self.settings)]
        words += [f"--data-dir={self.data_dir.absolute()}", f"--out={self.folder.absolute()}"]
        if self.plain:
            words.append("--plain")
        if device:
            words.append(f"--device={device}")
        return words

    def epochs_done(self) -> int:
        log = self.folder / "log.csv"
        return len(log.read_bytes().splitlines()[1:]) if log.is_file() else 0


def cpu_share(runs: int) -> tuple[int, int]:
    """How many runs go at once, and the threads of each. Threads gain far less than processes."""
    cores = torch.get_num_threads()
    at_once = runs if runs < 2 * cores else cores  # so that no core idles through a second round
    at_once = max(1, min(at_once, psutil.virtual_memory().available // BYTES_PER_CPU_RUN))
    return at_once, max(cores // at_once, 1)


def run_all(jobs: list[Job], devices: list[str]) -> list[Job]:
    """Train what is unfinished, and return the jobs that failed."""
    unfinished = [job for job in jobs if not is_finished(job.folder, job.settings, job.data_dir)]
    if finished := len(jobs) - len(unfinished):
        print(f"{finished} of {len(jobs)} runs were already finished: nothing is trained for them.")
    usable = []  # each data set is fetched, or refused, once
    for dataset, job in {job.settings.dataset: job for job in unfinished}.items():
        with console.going_on("error"):
            datasets.load(job.settings, job.data_dir, torch.device("cpu"))
            usable.append(dataset)
    waiting = [job for job in unfinished if job.settings.dataset in usable]
    failed = [job for job in unfinished if job not in waiting]
    free, environment = list(devices), dict(os.environ)
    if devices == ["cpu"]:
        at_once, threads = cpu_share(len(waiting))
        free = ["cpu"] * at_once
        environment["OMP_NUM_THREADS"] = environment["MKL_NUM_THREADS"] = str(threads)
    if waiting:
        print(f"Training {len(waiting)} runs on {', '.join(devices)}, {len(free)} at a time.")

    running: dict[Job, tuple[Popen, str]] = {}
    epochs = sum(job.settings.epochs for job in jobs)
    bar = console.progress_bar(total=epochs, initial=sum(map(Job.epochs_done, jobs)), unit="epoch")
    for stop in signal.SIGTERM, signal.SIGHUP:  # as Ctrl-C, so that `finally` runs
        if signal.getsignal(stop) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(stop, signal.default_int_handler)
    try:
        while waiting or running:
            while waiting and free:
                job, device = waiting.pop(0), free.pop(0)
                # Its errors and notices reach our stderr, and its progress is in its log.
                running[job] = Popen(job.command(device), stdout=DEVNULL, env=environment), device
            time.sleep(0.5)
            for job, (process, device) in list(running.items()):
                if process.poll() is None:
                    continue
                del running[job]
                free.append(device)
                bar.write(f"  {'failed' if process.returncode else 'finished'}: {job.folder.name}")
                if process.returncode:
                    failed.append(job)
                elif waiting:
                    with console.going_on("The runs go on, but the report was not written"):
                        report.write(job.root)
            bar.update(sum(map(Job.epochs_done, jobs)) - bar.n)
    finally:
        for process, _ in running.values():
            process.terminate()
            process.wait()
        bar.close()
    return failed
