"""What the demo says before and after it trains, all from real masks and its own results."""

import math
import statistics
import textwrap

import torch
from torch import Tensor, nn

from densenet import DenseBlock
from dropout import ARMS, Scheme
from harness.console import table
from schedules import v3
from study.results import Setup

SCHEMES = {
    "standard dropout, survival 0.5": ARMS["standard"],
    "pre-dropout, survival 0.5": Scheme(schedule="uniform"),
    "pre-dropout, v3 (specialized)": Scheme(),
}


def what_consumers_see(
    scheme: Scheme | None, n: int, k: int, shape: tuple[int, int, int]
) -> list[Tensor]:
    """The masked input of consumers 1 to n + 1, in a real block whose features are all ones.

    Every source has k channels. `shape` is the number of samples, the height and the width.
    """
    samples, height, width = shape
    ones = torch.ones(samples, k, height, width)
    block = DenseBlock(k, n, k, False, scheme)
    seen = []

    def spy(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        seen.append(inputs[0])
        return ones

    for layer in block.layers:
        layer.register_forward_hook(spy)
    with torch.no_grad():
        output = block(ones)
    return [*seen, output]


def mechanism(n: int = 3, samples: int = 10_000) -> str:
    torch.manual_seed(0)
    sources = [f"source {i}" for i in range(n + 1)]
    survival_rows = []
    for j in range(1, n + 2):
        survival = [f"{v3(i, j, n):.2f}" if i < j else "" for i in range(n + 1)]
        survival_rows.append([f"layer {j}" if j <= n else "block output", *survival])
    lost_rows = []
    for label, scheme in SCHEMES.items():
        seen = what_consumers_see(scheme, n, 1, (samples, 1, 1))
        lost = [torch.stack([x[:, i] == 0 for x in seen[i:]]).all(0) for i in range(n + 1)]
        lost_rows.append([label, *(f"{share.float().mean():.0%}" for share in lost)])
    return (
        f"A dense block of {n} layers. Source 0 is its input, and source i is what layer i adds.\n"
        "In the paper's schedule, v3, a consumer keeps a feature map with this chance:\n\n"
        f"{table(['consumer', *sources], survival_rows)}\n\n"
        f"The features that no consumer sees, and so are lost for good, in {samples:,} draws:\n\n"
        f"{table(['', *sources], lost_rows)}\n"
    )


def explanation(setup: Setup) -> str:
    settings, data = setup.example.settings, setup.example.config.data
    steps = settings.epochs * math.ceil(data.train_images / settings.batch_size)
    seeds = min(map(len, setup.arms.values()))
    fits = []
    for arm, runs in setup.arms.items():
        errors = [row.train_error for result in runs.values() for row in result.log]
        fits.append(f"{arm} {statistics.mean(errors):.1f}%")
    error = setup.example.scores["test_error"]
    standard_error = math.sqrt(error * (100 - error) / data.test_images)
    points = [
        f"This does not test the paper's ranking: each arm took {steps:,} steps, against the "
        "paper's 234,600. Masks slow learning, which costs most in a short run. Training error, "
        f"averaged over the run: {', '.join(fits)}.",
        f"Seeds: {seeds}. With {data.test_images:,} {data.held_out} images, an error is uncertain "
        f"by ±{standard_error:.1f} points. Another seed or CPU can change the order: see --seeds.",
        "BatchNorm learns its statistics on masked features, and then meets unmasked ones: the "
        "variance shift. What re-estimating them gains in the table is its cost.",
    ]
    return "".join(textwrap.fill(f"- {p}", 96, subsequent_indent="  ") + "\n" for p in points)
