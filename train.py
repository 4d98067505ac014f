"""Train one network by the paper's recipe. The same command again resumes an interrupted run.

With no arguments: DenseNet-BC-100 with specialized dropout, on CIFAR-10.
"""

import argparse
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, Optimizer
from tqdm import tqdm

from dropout import Scheme
from harness import console, devices, flags, models, speed
from harness.datasets import Batch, ImageSet
from harness.flags import check_positive, setting
from harness.run import Run, is_finished, locked
from harness.storage import Epoch, Final, read_config

type Score = tuple[float, float]  # the mean loss, and the error in %


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What defines a run. The defaults are the paper's.

    Each field has a flag, a part of the folder's name and a place in the report.
    """

    model: str = setting("densenet-bc-100", models.NAMES)
    dropout: Scheme | None = Scheme("pre", "channel", "v3", min_survival=0.5)
    growth_rate: int = setting(12, "the channels that each dense layer adds")
    epochs: int = setting(300, "passes over the training images")
    batch_size: int = setting(64, "images per step")
    lr: float = setting(0.1, "the learning rate, divided by 10 at 50% and 75%")
    weight_decay: float = setting(1e-4, "on every parameter")
    seed: int = setting(0, "fixes the first weights, the batches and the masks")

    dataset: str = setting("cifar10", "cifar10, cifar100, digits, an image folder or an .npz")
    train_size: int | None = setting(None, "use only this many training images")
    test_size: int | None = setting(None, "use only this many test images")
    image_size: int | None = setting(None, "scale and crop the images to squares of this side")
    no_flip: bool = setting(False, "never mirror the images")
    test_set: str | None = setting(None, "the folder of test classes, if it lies apart")
    validate: bool = setting(False, "score on validation images instead")

    def __post_init__(self) -> None:
        check_positive(self, "growth_rate", "epochs", "batch_size", "lr")
        check_positive(self, "train_size", "test_size", "image_size")
        check_positive(self, "weight_decay", "seed", or_zero=True)
        models.check(self.model, self.growth_rate, self.dropout)

    def rates(self, train_images: int) -> list[float]:
        return [learning_rate(self, epoch, train_images) for epoch in range(self.epochs)]


def learning_rate(settings: Settings, epoch: int, train_images: int) -> float:
    """The rate of an epoch, counted from 0."""
    if epoch >= 0.75 * settings.epochs:
        return settings.lr / 100
    if epoch >= 0.5 * settings.epochs:
        return settings.lr / 10
    steps_done = epoch * math.ceil(train_images / settings.batch_size)
    if settings.model == "resnet-110" and steps_done < 400:  # He et al.'s warm-up
        return settings.lr / 10
    return settings.lr


def make_optimizer(model: nn.Module, settings: Settings) -> Optimizer:
    return SGD(
        model.parameters(),
        lr=settings.lr,
        momentum=0.9,
        nesterov=True,
        weight_decay=settings.weight_decay,
        fused=isinstance(model, speed.Fast) or None,  # the same update, in one kernel
    )


@dataclass
class Tally:
    """The sums stay on the device, so that a GPU is waited for only when they are read."""

    losses: Tensor | float = 0
    mistakes: Tensor | int = 0
    images: int = 0

    def add(self, logits: Tensor, labels: Tensor) -> None:
        self.losses += F.cross_entropy(logits.detach(), labels, reduction="sum")
        self.mistakes += (logits.argmax(1) != labels).sum()
        self.images += len(labels)

    def score(self) -> Score:
        return float(self.losses) / self.images, 100 * int(self.mistakes) / self.images


def train_epoch(model: nn.Module, optimizer: Optimizer, batches: Iterable[Batch]) -> Score:
    model.train()  # the masks are on
    tally = Tally()
    for images, labels in batches:
        optimizer.zero_grad()
        logits = model(images)  # (N, classes)
        loss = F.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        tally.add(logits, labels)
    return tally.score()


@torch.no_grad()
def evaluate(model: nn.Module, batches: Iterable[Batch]) -> Score:
    model.eval()  # the masks are off
    tally = Tally()
    for images, labels in batches:
        tally.add(model(images), labels)
    return tally.score()


@torch.no_grad()
def reestimate_batchnorm(model: nn.Module, batches: Iterable[Batch]) -> None:
    """Set BatchNorm's statistics to their average over these batches, with the masks off."""
    model.eval()
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    seen = 0
    for images, _ in batches:
        seen += len(images)
        for norm in norms:
            norm.train()
            norm.momentum = len(images) / seen  # makes the running average a plain mean
        model(images)


def start_stream(seed: int, stream: int) -> None:
    """Each epoch has its own random stream, so a resumed run needs no saved random state.

    Order and augmentation are drawn from it before any mask, so all arms of a seed share them.
    """
    state = np.random.SeedSequence([seed, stream]).generate_state(1)
    torch.manual_seed(int(state[0]))


def train(settings: Settings, data: ImageSet, run: Run, plain: bool) -> None:
    start_stream(settings.seed, 0)  # stream 0 draws the first weights
    classes, shape = len(data.summary.classes), data.summary.shape
    network = models.build(settings.model, settings.growth_rate, settings.dropout, classes, shape)
    network.to(data.device)
    # With --plain, the network itself. Otherwise a faster form of it, with the same parameters.
    model = speed.fastest(network, data, settings.batch_size, plain)
    optimizer = make_optimizer(model, settings)
    run.restore(network, optimizer, precision=getattr(model, "precision", "fp32 plain"))

    for epoch in range(run.epochs_done, settings.epochs):
        start = time.perf_counter()
        start_stream(settings.seed, epoch + 1)  # streams 1 to 300 are the epochs'
        rate = learning_rate(settings, epoch, data.summary.train_images)
        for group in optimizer.param_groups:
            group["lr"] = rate
        batches = data.augmented_batches(settings.batch_size)
        train_loss, train_error = train_epoch(model, optimizer, batches)
        seconds = time.perf_counter() - start

        test_loss, test_error = evaluate(model, data.test_batches())
        row = Epoch(epoch + 1, rate, train_loss, train_error, test_loss, test_error, seconds)
        run.save_epoch(network, optimizer, row)
        left = tqdm.format_interval((settings.epochs - row.epoch) * seconds)
        print(
            f"epoch {row.epoch}/{settings.epochs}  lr {rate:g}  loss {train_loss:.3f}  "
            f"error: train {train_error:.2f}% {data.summary.held_out} {test_error:.2f}%  "
            f"{seconds:.1f} s, {left} left"
        )

    # The result is the last epoch's test error, never the best one. Two diagnostics go with it.
    _, masks_off = evaluate(model, data.unaugmented_batches())
    start_stream(settings.seed, settings.epochs + 1)  # one more stream, for one more pass
    reestimate_batchnorm(model, data.augmented_batches(settings.batch_size))
    _, reestimated = evaluate(model, data.test_batches())
    run.finish(Final(run.log[-1].test_error, masks_off, reestimated))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    flags.add(parser, Settings)
    parser.add_argument("--out", type=flags.path, help="the run's folder (default: one in runs/)")
    args = parser.parse_args(argv)

    with console.short_errors():
        settings = flags.apply(args, Settings())
        folder = args.out or Path("runs", flags.run_name(settings, args.plain))
        if is_finished(folder, settings, args.data_dir):
            print("This run was already finished, so nothing was trained.")
        else:
            with locked(folder, settings) as run:
                data = run.load_images(args.data_dir, devices.pick(args.device))
                train(settings, data, run, args.plain)
        config = read_config(folder)
        assert config.final
        error = f"{config.data.held_out} error {config.final.test_error:.2f}%"
        print(f"{folder}: {error} after {settings.epochs} epochs")


if __name__ == "__main__":
    main()
