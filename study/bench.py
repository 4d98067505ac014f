"""Times train.py's step beside torchvision's DenseNet, after checking that the two agree.

Each contender has a process of its own, and takes turns with ours. Only two exist at a time.
"""

import resource
import sys
from argparse import Namespace
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from multiprocessing import get_context
from time import perf_counter
from typing import Any

import numpy as np
import psutil
import torch
import torchvision
from torch import nn

from dropout import ARMS
from harness import console, devices, models, speed
from harness.datasets import ImageSet
from harness.folded import folded_forward
from harness.splits import Split
from train import Settings, evaluate, make_optimizer, train_epoch

COLUMNS = ["step, ms", "memory, MB", "start-up, s", "10,000 tests, s", "300 epochs, h"]


def in_peer_order(ours: Any) -> nn.Module:
    modules = nn.ModuleList([ours.stem])
    for block, transition_or_head in zip(ours.blocks, ours.exits, strict=True):
        modules.extend([block, transition_or_head])
    return modules


def torchvision_peer(ours: Any) -> nn.Module:
    """With a CIFAR stem, and the weights of one of our DenseNet-BCs."""
    n, k = len(ours.blocks[0].layers), ours.stem.out_channels // 2
    peer = torchvision.models.DenseNet(k, (n, n, n), 2 * k, num_classes=10)
    peer.features.conv0 = nn.Conv2d(3, 2 * k, 3, padding=1, bias=False)
    del peer.features[1:4]  # the BatchNorm, ReLU and pool of the ImageNet stem
    tensors = in_peer_order(ours).state_dict().values()
    peer.load_state_dict(dict(zip(peer.state_dict(), tensors, strict=True)))
    return peer


def disagreement(ours: nn.Module, peer: nn.Module) -> float:
    """The largest difference in logits or gradients, plain or folded, in float64."""
    images = torch.randn(2, 3, 16, 16, dtype=torch.float64)
    expected, gaps = speed.outcome(peer.double(), peer, images), []
    for forward in ours.double(), partial(folded_forward, ours):
        found = speed.outcome(forward, in_peer_order(ours), images)
        gaps += [(found[name] - expected[name]).abs().max() for name in ("logits", "gradients")]
    return float(torch.stack(gaps).max())


@cache  # a process builds its contender once
class Contender:
    def __init__(self, name: str, settings: Settings, device: torch.device, plain: bool) -> None:
        self.batch_size = settings.batch_size
        side, count = settings.image_size or 32, 30 * settings.batch_size
        images = np.random.default_rng(0).integers(256, size=(count, side, side, 3), dtype=np.uint8)
        train = Split(images, (np.arange(count) % 10).astype(str), "noise")
        test = train.take(np.arange(256) % count, "noise")
        self.data = ImageSet(train, test, list("0123456789"), device, flip=True)
        shape = self.data.summary.shape
        model = models.build(settings.model, settings.growth_rate, settings.dropout, 10, shape)
        if "peer" in name and settings.model.startswith("densenet-bc"):
            model = torchvision_peer(model)
        model.to(device)

        memory_before, start = psutil.Process().memory_info().rss, perf_counter()
        if "peer" not in name:
            model = speed.fastest(model, self.data, self.batch_size, plain)
        elif name != "peer":
            model = speed.Fast(model, device, self.batch_size if "compiled" in name else None)
        self.model, self.optimizer = model, make_optimizer(model, settings)
        self.time_steps(3)
        self.start_up = perf_counter() - start
        unit = 1 if sys.platform == "darwin" else 1024
        self.memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit - memory_before
        if device.type == "cuda":
            torch.cuda.empty_cache()  # forget what autotuning tried
            self.time_steps(1)
            self.memory = torch.cuda.memory_reserved(device)

    def time_steps(self, steps: int) -> float:
        batches = islice(self.data.augmented_batches(self.batch_size), steps)
        start = perf_counter()
        train_epoch(self.model, self.optimizer, batches)  # waits for a GPU once, at its end
        return (perf_counter() - start) / steps


def one_round(name: str, settings: Settings, device: torch.device, plain: bool) -> list[float]:
    """A value for each of the columns."""
    contender = Contender(name, settings, device, plain)
    contender.time_steps(1)  # the first step after a wait finds its caches and pages cold
    step = contender.time_steps(30 if device.type == "cuda" else 2)
    start = perf_counter()
    evaluate(contender.model, contender.data.test_batches())
    test = (perf_counter() - start) * 10_000 / 256
    seconds = contender.start_up + 300 * (50_000 / settings.batch_size * step + test)
    return [1000 * step, contender.memory / 1e6, contender.start_up, test, seconds / 3600]


def run(settings: Settings, args: Namespace) -> None:
    device = devices.pick(args.device)
    if settings.model.startswith("densenet-bc"):
        network = models.build(settings.model, settings.growth_rate, None, 10, [3, 16, 16])
        gap = disagreement(network, torchvision_peer(network))
        print(f"largest difference from torchvision in logits and gradients: {gap:.1e}")
        if not gap < 1e-8:
            raise ValueError("the models disagree, so their times cannot be compared")
    print(f"{devices.describe(device)}, torch {torch.__version__}, bf16 {devices.has_bf16(device)}")
    others = dict.fromkeys(["peer", "tuned peer", "compiled peer"], ARMS["none"])
    if "densenet" in settings.model and not args.dropout:
        others |= {"ours, none": ARMS["none"], "ours, standard": ARMS["standard"]}

    rounds = defaultdict(list)
    leads = {"ours": "1.00x"}
    new_process = partial(ProcessPoolExecutor, 1, get_context("spawn"))
    with new_process() as ours:
        ours.submit(one_round, "ours", settings, device, args.plain).result()  # may refuse
        for name, scheme in others.items():
            print(f"timing: {name}")
            with new_process() as other, console.going_on(f"Leaving out the {name}"):
                turns = [(ours, "ours", settings), (other, name, replace(settings, dropout=scheme))]
                for process, who, recipe in turns * args.rounds:
                    turn = process.submit(one_round, who, recipe, device, args.plain)
                    rounds[who].append(turn.result())
                ratios = (np.array(rounds[name]) / rounds["ours"][-args.rounds :])[:, 0]
                low, lead, high = np.percentile(ratios, [25, 50, 75])
                leads[name] = f"{lead:.2f}x ({low:.2f} to {high:.2f})"
    medians = {name: [f"{x:.1f}" for x in np.median(rounds[name], axis=0)] for name in leads}
    rows = [[name, lead, *medians[name]] for name, lead in leads.items()]
    print(console.table([settings.model, "our lead (quartiles)", *COLUMNS], rows))
