"""The paper's claims as gaps between errors, and whether runs bear them out."""

from statistics import mean
from typing import NamedTuple

from scipy.stats import ttest_1samp

from study.paper import BC76, BC100, BC148, C100, EXPERIMENTS, RESNET_1001, TABLES, run
from study.results import Seeds
from train import Settings

METHOD = (
    "Each claim asserts one or more gaps between errors. Each gap gets a two-sided t-test on its "
    "per-seed values, paired by seed. A claim *holds* if every gap has the paper's sign at the 5% "
    "level. It is *contradicted* if one has the other sign at 5% divided by the number of gaps. "
    "Otherwise it is *within noise*. One seed gives a direction, never a verdict."
)


class Gap(NamedTuple):
    """The paper says that the errors of `higher`, plus `offset`, exceed those of `lower`."""

    higher: list[Settings]
    lower: list[Settings]
    metric: str = "test_error"
    offset: float = 0

    def per_seed(self, ours: dict[Settings, Seeds]) -> list[float]:
        """The gap, for each seed that has all of its runs."""
        seeds = set.intersection(*(set(ours.get(term, {})) for term in self.higher + self.lower))
        gaps = []
        for seed in sorted(seeds):
            higher = sum(ours[term][seed].scores[self.metric] for term in self.higher)
            lower = sum(ours[term][seed].scores[self.metric] for term in self.lower)
            gaps.append(round(higher + self.offset - lower, 6))
        return gaps


def verdict(gaps: list[list[float]]) -> str:
    chances = [ttest_1samp(gap, 0).pvalue if len(gap) > 1 else 1 for gap in gaps]
    if any(p < 0.05 / len(gaps) and mean(gap) < 0 for gap, p in zip(gaps, chances, strict=True)):
        return "contradicted"
    if not all(gaps):
        return "not run"
    agree = sum(mean(gap) > 0 for gap in gaps)
    if min(map(len, gaps)) == 1:
        return f"no verdict from one seed: {agree} of {len(gaps)} gaps point the paper's way"
    return "holds" if agree == len(gaps) and all(p < 0.05 for p in chances) else "within noise"


def _ranking(number: int, best: str, worst: str | None = None) -> dict[str, list[Gap]]:
    """The claim, for each row of a table, that one column is best and another worst."""
    claims = {}
    table = TABLES[f"table{number}"]
    for dataset, model in table.rows:
        cells = table.cells(dataset, model)
        text = f"Table {number}, {model}, {dataset}: {best} is best"
        gaps = [Gap([cells[other]], [cells[best]]) for other in cells if other != best]
        if worst:  # Table 4 ranks the worst among the three non-uniform schedules
            text += f", {worst} worst"
            between = [other for other in cells if other not in (best, worst, "uniform")]
            gaps += [Gap([cells[worst]], [cells[other]]) for other in between]
        claims[text] = gaps
    return claims


def _gain_grows(shallow: str, deep: str) -> Gap:
    """none(deep) - specialized(deep) > none(shallow) - specialized(shallow), on CIFAR-100."""
    higher = [run(C100, deep, "none"), run(C100, shallow, "specialized")]
    return Gap(higher, [run(C100, deep, "specialized"), run(C100, shallow, "none")])


def _figure5(masks: str, metric: str) -> dict[str, list[Gap]]:
    specialized, none = EXPERIMENTS["figure5"]
    text = f"Figure 5: higher training error (masks {masks}), lower test error"
    return {text: [Gap([specialized], [none], metric), Gap([none], [specialized])]}


CLAIMS = {
    **_ranking(1, best="specialized"),
    "Table 1, cifar100: the gain over no dropout grows with depth": [
        _gain_grows(BC76, BC100),
        _gain_grows(BC100, BC148),
    ],
    f"Table 1: specialized {BC100} beats the published ResNet-1001": [
        Gap([], [run(data, BC100, "specialized")], offset=e) for data, e in RESNET_1001.items()
    ],
    **_ranking(2, best="pre"),
    **_ranking(3, best="channel", worst="layer"),
    **_ranking(4, best="v3", worst="v2"),
    **_ranking(5, best="specialized"),
    **_figure5("on", "train_error"),
    **_figure5("off", "train_error_masks_off"),
}
