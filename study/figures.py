"""The report's curves and the lesson's pictures, from real logs, schedules, masks and weights."""

import textwrap
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from dropout import ARMS, GRANULARITIES, Scheme
from schedules import SCHEDULES
from study import results
from study.demo import what_consumers_see
from trained import load_run

# Okabe and Ito's colours, which colour-blind readers can tell apart; the dashes differ as well.
LINES: dict[str, Any] = {
    "none": {"color": "#000000", "linestyle": ":"},
    "standard": {"color": "#E69F00", "linestyle": "--"},
    "specialized": {"color": "#0072B2", "linestyle": "-"},
}
OTHER_COLOURS = "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#999999"
COLOURS = {"dropped": "#F5D08A", "kept": "#0072B2", "lost for good": "#B22200"}
matplotlib.rcParams.update({"font.size": 14, "lines.linewidth": 2, "text.parse_math": False})


def panels(title: str, columns: int, height: float) -> tuple[Figure, list[Any]]:
    figure = Figure((12, height), layout="constrained")
    figure.suptitle(textwrap.fill(title, 90), fontsize=15)
    return figure, list(figure.subplots(1, columns, sharey=True, squeeze=False).flat)


def curves(setup: results.Setup) -> Figure:
    """For each arm, the mean over seeds, in a band from the lowest to the highest."""
    figure, axes = panels(setup.title, 2, height=5)
    held_out = setup.example.config.data.held_out
    labels = {"train_error": "training (masks on, augmented)", "test_error": held_out}
    for ax, (metric, label) in zip(axes, labels.items(), strict=True):
        ax.set(title=label, xlabel="epoch")
        ax.set_prop_cycle(color=OTHER_COLOURS)
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        ax.grid(alpha=0.3)
        for arm, seeds in setup.arms.items():
            errors = np.array([[getattr(row, metric) for row in run.log] for run in seeds.values()])
            epochs = np.arange(errors.shape[1]) + 1
            (line,) = ax.plot(epochs, errors.mean(0), label=arm, **LINES.get(arm, {}))
            ax.fill_between(epochs, errors.min(0), errors.max(0), fc=line.get_color(), alpha=0.15)
    axes[0].set(ylabel="error, %", ylim=(0, None))
    axes[0].legend(title="dropout", loc="upper right")
    return figure


def sampled_masks(title: str, schemes: dict[str, Scheme | None], n: int, k: int) -> Figure:
    """A row for each consumer. In it, each of a source's k feature maps is a column of pixels."""
    pixels = 3
    figure, axes = panels(title, len(schemes), height=5.2)
    for ax, (label, scheme) in zip(axes, schemes.items(), strict=True):
        cells = torch.full((n + 1, pixels + 1, (n + 1) * k), torch.nan)  # with a blank row each
        for row, x in enumerate(what_consumers_see(scheme, n, k, (1, pixels, 1))):
            cells[row, :pixels, : x.shape[1]] = x[0, :, :, 0].T > 0
        never_kept = (cells != 1).all(0)
        cells[(cells == 0) & never_kept] = 2
        colours = ListedColormap(list(COLOURS.values()))
        ax.pcolormesh(cells.flatten(0, 1), cmap=colours, vmin=0, vmax=2, edgecolor="white", lw=0.3)
        ax.vlines(range(0, (n + 2) * k, k), 0, (n + 1) * (pixels + 1), "white", lw=5)
        sources = ["input", *(f"layer {i}" if len(schemes) < 3 else i for i in range(1, n + 1))]
        consumers = [*(f"layer {j}" for j in range(1, n + 1)), "output"]
        ax.set_xticks([k * (i + 0.5) for i in range(n + 1)], sources)
        ax.set_yticks([j * (pixels + 1) + pixels / 2 for j in range(n + 1)], consumers)
        ax.set(title=label, xlabel="source: where a feature was made", frame_on=False)
        ax.set_ylim((n + 1) * (pixels + 1) - 1, 0)
    axes[0].set_ylabel("consumer: who reads it")
    legend = [Patch(color=colour, label=label) for label, colour in COLOURS.items()]
    axes[-1].legend(handles=legend, loc="upper right", fontsize=12)
    return figure


def heat_maps(title: str, maps: dict[str, Tensor], label: str) -> Figure:
    """Each map has a row per consumer j = 1..n+1 and a column per source i = 0..n."""
    figure, axes = panels(title, len(maps), height=4.4)
    known = torch.cat([values[~values.isnan()] for values in maps.values()])
    style = {"cmap": "viridis", "vmin": known.min(), "vmax": known.max(), "aspect": "auto"}
    for ax, (name, values) in zip(axes, maps.items(), strict=True):
        edges = -0.5, len(values) - 0.5, len(values) + 0.5, 0.5
        image = ax.imshow(values.numpy(), extent=edges, **style)
        ax.set(title=textwrap.fill(name, 12), xlabel="source i")
        for axis in ax.xaxis, ax.yaxis:
            axis.set_major_locator(MaxNLocator(7, integer=True))
    axes[0].set_ylabel("consumer j")
    figure.colorbar(image, ax=axes, label=label)
    return figure


def survival_maps(n: int = 6) -> Figure:
    maps = {}
    for name, schedule in SCHEDULES.items():
        maps[name] = torch.full((n + 1, n + 1), torch.nan)
        for j in range(1, n + 2):
            maps[name][j - 1, :j] = torch.tensor([schedule(i, j, n) for i in range(j)])
    title = f"The schedules in a block of {n} layers (consumer {n + 1} is the block's output)"
    return heat_maps(title, maps, "survival")


def reuse_map(model: Any, block: int = 1) -> Tensor:
    """Mean absolute weight from source i to consumer j, over that consumer's mean."""
    consumers = [*model.blocks[block].layers, model.exits[block]]
    reuse = torch.full((len(consumers), len(consumers)), torch.nan)
    source_ends: list[int] = []
    for row, (_norm, _relu, conv, *_) in enumerate(consumers):
        weight = conv.weight.detach().abs().mean((0, 2, 3))  # of each input channel
        for column, source in enumerate(weight.tensor_split(source_ends)):
            reuse[row, column] = source.mean() / weight.mean()
        source_ends.append(len(weight))
    return reuse


def draw_all(root: Path) -> None:
    """Into root/figures. Each set of DenseNet runs below `root` gets a map of feature reuse."""
    torch.manual_seed(0)
    arms = {"standard dropout": ARMS["standard"], "specialized dropout": ARMS["specialized"]}
    grains: dict[str, Scheme | None] = {g: Scheme("pre", g, "uniform") for g in GRANULARITIES}
    column = "Each column is one feature map"
    figures = {
        "block.png": sampled_masks(f"A dense block of 4 layers. {column}.", arms, n=4, k=8),
        "granularity.png": sampled_masks(f"Pre-dropout, survival 0.5. {column}.", grains, n=4, k=4),
        "schedules.png": survival_maps(),
    }
    runs = [run for run in results.read_all(root)[0] if (run.folder / "checkpoint.pt").exists()]
    setups, _ = results.group([run for run in runs if "densenet" in run.settings.model])
    for setup in setups:
        folders = {arm: seeds[min(seeds)].folder for arm, seeds in setup.arms.items()}
        maps = {arm: reuse_map(load_run(folder)[0]) for arm, folder in folders.items()}
        title = f"Feature reuse in the second block of {setup.title}"
        figures[f"reuse-{setup.file_name}"] = heat_maps(title, maps, "relative mean |weight|")
    (root / "figures").mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(root / "figures" / name, dpi=100)
        print(root / "figures" / name)
    if not setups:
        print(f"The map of feature reuse needs a finished run in {root}: run the demo first.")
