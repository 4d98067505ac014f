"""Turns run folders into report.md, with its figures and a CSV of all runs beside it."""

import csv
import re
import sys
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from statistics import mean, stdev

from harness.console import table
from harness.flags import arm_name
from study import claims, figures, paper, results
from study.results import Result, Seeds, Setup, printable
from train import Settings

METRICS = {
    "test_error": "{} error",
    "test_error_reestimated": "with BN re-estimated",
    "train_error": "training, masks on",
    "train_error_masks_off": "training, masks off",
}
LEGEND = (
    "Errors are in %, after the last epoch: mean ± standard deviation over seeds. The first is the "
    "result. *With BN re-estimated* is that error once BatchNorm's statistics are recomputed with "
    "the masks off; what it gains is the cost of variance shift. The training error with the masks "
    "on is the last epoch's running error, on augmented images; with the masks off it is measured "
    "like the test error. A *paired difference* is taken seed by seed."
)


def escape(text: str) -> str:
    """Users' names stay text in Markdown. An underscore within a word is harmless."""
    one_line = " ".join(printable(text).split())
    return re.sub(r"[\\`*\[\]<>|&#~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line)


def spread(values: list[float], sign: str = "") -> str:
    if len(values) == 1:
        return f"{values[0]:{sign}.2f}"
    return f"{mean(values):{sign}.2f} ± {stdev(values):.2f}"


def errors(seeds: Seeds, metric: str = "test_error") -> str:
    return spread([result.scores[metric] for result in seeds.values()])


def score_tables(setup: Setup) -> str:
    """Each arm's errors, and the difference between any two arms that share seeds."""
    labels = [label.format(setup.example.config.data.held_out) for label in METRICS.values()]
    rows = [
        [escape(arm), str(len(seeds)), *(errors(seeds, metric) for metric in METRICS)]
        for arm, seeds in setup.arms.items()
    ]
    text = table(["dropout", "seeds", *labels], rows)
    pairs = []
    for (arm, runs), (later_arm, later) in combinations(setup.arms.items(), 2):
        shared = sorted(runs.keys() & later.keys())
        gaps = [later[n].scores["test_error"] - runs[n].scores["test_error"] for n in shared]
        if gaps:
            pairs.append([escape(f"{later_arm} minus {arm}"), str(len(gaps)), spread(gaps, "+")])
    if pairs:
        text += "\n\n" + table(["paired difference", "seeds", labels[0]], pairs)
    return text


def setup_section(setup: Setup, root: Path) -> list[str]:
    figure = f"report-{setup.file_name}"
    figures.curves(setup).savefig(root / figure, dpi=90)
    config, data = setup.example.config, setup.example.config.data
    machines = {m for seeds in setup.arms.values() for r in seeds.values() for m in r.machines}
    details = f"{config.parameters:,} parameters; mean rate {mean(setup.example.rates):.3g}; "
    details += f"{data.test_images:,} {data.held_out} images; data fingerprint {data.fingerprint}. "
    details += f"Run on {'; '.join(sorted(machines))}."
    picture = f"![Errors per epoch]({figure})"
    return [f"## {escape(setup.title)}", score_tables(setup), escape(details), picture]


def paper_section(setups: list[Setup]) -> list[str]:
    ours: dict[Settings, Seeds] = {}  # by their settings with seed 0
    for setup in setups:
        for seeds in setup.arms.values():
            example = next(iter(seeds.values()))
            if example.is_papers():  # of a plain arm and a fast one, that with more seeds counts
                key = replace(example.settings, seed=0)
                ours[key] = max(ours.get(key, {}), seeds, key=len)

    def cell(settings: Settings) -> str:
        published = f"{paper.PUBLISHED[settings]:.2f}" if settings in paper.PUBLISHED else "–"
        if settings not in ours:
            return published
        return f"**{errors(ours[settings])}** (n={len(ours[settings])}) / {published}"

    parts = [
        "## The paper's experiments",
        f"{len(ours)} of the paper's {len(paper.EXPERIMENTS['all'])} runs are finished. Plain "
        "numbers are the published test errors, and a dash is one that we do not have. Ours are "
        "bold, with n seeds: only finished runs of the full recipe on the official data count.",
    ]
    for spec in paper.TABLES.values():
        cells = spec.runs()
        if any(s in ours for s in cells) or all(s in paper.PUBLISHED for s in cells):
            rows = [[*row, *map(cell, spec.cells(*row).values())] for row in spec.rows]
            parts += [f"### {spec.title}", table(["data", "model", *spec.columns], rows)]
    return parts + claims_section(ours)


def claims_section(ours: dict[Settings, Seeds]) -> list[str]:
    rows = []
    for claim, gaps in claims.CLAIMS.items():
        values = [gap.per_seed(ours) for gap in gaps]
        if any(values):
            means = [f"{mean(gap):+.2f}" if gap else "–" for gap in values]
            rows.append([claim, claims.verdict(values), ", ".join(means)])
    parts = ["### Claims"]
    if rows:
        header = ["claim", "verdict", "gaps in points (+ is the paper's sign)"]
        parts += [claims.METHOD, table(header, rows)]
    untested = len(claims.CLAIMS) - len(rows)
    return parts + [f"{untested} of the paper's {len(claims.CLAIMS)} claims have no runs yet."]


def write_csv(runs: list[Result], path: Path) -> None:
    rows = []
    for result in runs:
        row = {"run": result.name} | vars(result.settings)
        row["dropout"] = arm_name(result.settings.dropout)
        row["parameters"] = result.config.parameters
        row["epochs_done"] = len(result.log)
        row |= {metric: result.scores.get(metric) for metric in METRICS}
        row["train_seconds"] = round(sum(epoch.train_seconds for epoch in result.log), 1)
        row["machines"] = "; ".join(sorted(result.machines))
        row["held_out"] = result.config.data.held_out
        rows.append(map(as_text, row.values()))
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([row.keys(), *rows])


def as_text(value: object) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    text = "" if value is None else printable(str(value))
    return f"'{text}" if text.startswith(tuple("=+-@\t\r")) else text


def write(root: Path) -> list[Result]:
    runs, unreadable = results.read_all(root)
    for name, reason in unreadable.items():
        print(f"left out of the report: {name}: {reason}", file=sys.stderr)
    if not runs:
        raise ValueError(f"there are no runs in {root} to report on")
    setups, left_out = results.group(runs)
    sections = [part for setup in setups for part in setup_section(setup, root)]
    if any(result.scores and result.is_papers() for result in runs):
        parts = ["# Results", LEGEND, *paper_section(setups), *sections]
    else:
        parts = ["# Results", LEGEND, *sections, *paper_section(setups)]
    rows = [[escape(name), escape(why)] for name, why in sorted((left_out | unreadable).items())]
    if rows:
        parts += ["## Not counted", table(["folder", "reason"], rows)]
    parts.append("Every run, with its settings: [report.csv](report.csv).\n")
    (root / "report.md").write_text("\n\n".join(parts), encoding="utf-8")
    write_csv(runs, root / "report.csv")
    return runs
