"""The paper's runs and published errors, as data."""

import csv
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dropout import ARMS, Scheme
from train import Settings

C10, C100 = DATASETS = "cifar10", "cifar100"
BC76, BC100, BC148 = "densenet-bc-76", "densenet-bc-100", "densenet-bc-148"
OTHER_NETWORKS = "alexnet", "vgg-16", "resnet-110", "resnet-164"


def run(dataset: str, model: str, arm: str) -> Settings:
    return Settings(dataset=dataset, model=model, dropout=ARMS[arm])


class Table(NamedTuple):
    title: str
    rows: list[tuple[str, str]]  # data set and model
    columns: dict[str, Scheme | None]

    def cells(self, dataset: str, model: str) -> dict[str, Settings]:
        row = Settings(dataset=dataset, model=model)
        return {name: replace(row, dropout=scheme) for name, scheme in self.columns.items()}

    def runs(self) -> list[Settings]:
        return [run for row in self.rows for run in self.cells(*row).values()]


TABLES = {
    "table1": Table(
        "Table 1: specialized dropout against the baselines",
        [(data, model) for data in DATASETS for model in (BC100, BC76, BC148)],
        {arm: ARMS[arm] for arm in ("specialized", "none", "standard")},
    ),
    "table2": Table(
        "Table 2: location (unit masks, uniform schedule)",
        [(C10, BC76), (C10, "densenet-40")],
        {location: Scheme(location, "unit", "uniform") for location in ("pre", "standard")},
    ),
    "table3": Table(
        "Table 3: granularity (pre-dropout, uniform schedule)",
        [(data, BC76) for data in DATASETS],
        {name: Scheme("pre", name, "uniform") for name in ("unit", "channel", "layer")},
    ),
    "table4": Table(
        "Table 4: schedule (pre-dropout, channel masks)",
        [(C10, BC76)],
        {name: Scheme(schedule=name) for name in ("uniform", "v1", "v2", "v3")},
    ),
    "table5": Table(
        "Table 5: other networks",
        [(data, model) for data in DATASETS for model in OTHER_NETWORKS],
        {arm: ARMS[arm] for arm in ("specialized", "none")},
    ),
}

PUBLISHED = {  # the test errors of Tables 1 and 5, in %. We do not have those of Tables 2 to 4.
    run(dataset, row["model"], row["dropout"]): float(row[dataset])
    for row in csv.DictReader(Path(__file__).with_name("published.csv").read_text().splitlines())
    for dataset in DATASETS
}
RESNET_1001 = {C10: 4.92, C100: 22.71}

# With 10 and with 100 classes. A run with another count came from edited code.
PARAMETERS = {
    "densenet-40": (1_019_722, 1_060_132),
    BC76: (486_730, 510_040),
    BC100: (769_162, 800_032),
    BC148: (1_514_890, 1_560_880),
    "alexnet": (2_851_786, 2_897_956),
    "vgg-16": (15_249_354, 15_295_524),
    "resnet-110": (1_727_962, 1_733_812),
    "resnet-164": (1_703_258, 1_726_388),
}


def rates(model: str) -> list[float]:
    """Those of the 300 epochs. A run with others came from edited code."""
    return [0.01 if model == "resnet-110" else 0.1] + [0.1] * 149 + [0.01] * 75 + [0.001] * 75


_DEMO = Settings(dataset="digits", model="densenet-bc-22", train_size=256)
_SMALL_CIFAR = Settings(train_size=2000, test_size=2000, image_size=16)
_QUICK = replace(_SMALL_CIFAR, model="densenet-bc-40", epochs=150)
_HEADLINE_FIRST = "table1", "table4", "table3", "table2", "table5"
EXPERIMENTS = {
    "demo": [replace(_DEMO, dropout=scheme) for scheme in ARMS.values()],
    "quick": [replace(_QUICK, dropout=scheme) for scheme in ARMS.values()],
    **{name: table.runs() for name, table in TABLES.items()},
    "figure5": [run(C10, BC148, "specialized"), run(C10, BC148, "none")],
    "all": list(dict.fromkeys(cell for name in _HEADLINE_FIRST for cell in TABLES[name].runs())),
}
