"""The report, on made-up run folders."""

import csv
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import ROOT

from dropout import ARMS, Scheme
from harness import models, storage
from harness.datasets import Summary
from harness.flags import run_name
from harness.storage import Config, Epoch, Final, Machine
from study import report
from study.claims import CLAIMS, verdict
from study.paper import EXPERIMENTS, PARAMETERS, PUBLISHED, RESNET_1001, TABLES
from train import Settings


def fake_run(
    settings, error, name=None, finished=True, parameters=None, fingerprint="abc", **others
):
    folder = Path("runs", name or run_name(settings))
    folder.mkdir(parents=True)
    data = Summary(fingerprint, settings.train_size or 9, 9, [3, 8, 8], [], [], [])
    data.fingerprint += str(data.train_images)
    data.held_out = "validation" if settings.validate else "test"
    parameters = parameters or PARAMETERS[settings.model][0]
    final = Final(error, 0.25, 0.75) if finished else None
    machines = [Machine("abacus", others.get("precision", "fp32"), "2", "3")]
    rates = others.get("rates") or settings.rates(50_000)
    # Every earlier epoch is better than the last.
    log = [Epoch(epoch, rate, *[0.125] * 5) for epoch, rate in enumerate(rates[:-1], 1)]
    if finished:
        log.append(Epoch(settings.epochs, rates[-1], *[0.5] * 5)._replace(test_error=error))
    storage.write_records(folder, log, Config(vars(settings), data, parameters, machines, final))
    return folder


def page():
    report.write(Path("runs"))
    return " ".join(Path("runs/report.md").read_text("utf-8").split())


def test_the_paper_has_44_distinct_runs_and_the_headline_comes_first():
    runs = EXPERIMENTS["all"]
    assert len({run_name(run) for run in runs}) == len(runs) == 44
    assert set(runs[:3]) == {Settings(dropout=scheme) for scheme in ARMS.values()}
    assert [len(table.runs()) for table in TABLES.values()] == [18, 4, 6, 4, 16]
    assert set(PUBLISHED) | set(EXPERIMENTS["figure5"]) <= set(runs)


def test_a_new_schedule_does_not_join_the_papers_grid():
    script = (
        "import schedules; schedules.SCHEDULES['v4'] = schedules.v1;"
        "from study.paper import EXPERIMENTS; print(len(EXPERIMENTS['all']))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT).strip() == b"44"


@pytest.mark.parametrize("name", PARAMETERS)
def test_the_grids_parameter_counts_are_those_of_the_models(name):
    built = [models.build(name, 12, None, classes, [3, 32, 32]) for classes in (10, 100)]
    assert tuple(map(models.count_parameters, built)) == PARAMETERS[name]


def test_the_papers_own_numbers_bear_out_its_claims():
    scores = {
        run: {0: SimpleNamespace(scores={"test_error": error})} for run, error in PUBLISHED.items()
    }
    gaps = [g for c, gaps in CLAIMS.items() if c.startswith(("Table 1", "Table 5")) for g in gaps]
    assert len(gaps) == 12 + 2 + len(RESNET_1001) + 8
    assert all(gap.per_seed(scores)[0] > 0 for gap in gaps)


@pytest.mark.parametrize("n, critical", [(2, 12.706), (3, 4.303), (5, 2.776), (31, 2.042)])
def test_the_t_test_matches_the_printed_tables(n, critical):
    noise = [1, -1] + [0] * (n - 2)
    standard_error = (2 / (n - 1) / n) ** 0.5
    for share, expected in (0.999, "within noise"), (1.001, "holds"):
        assert verdict([[share * critical * standard_error + x for x in noise]]) == expected


@pytest.mark.parametrize(
    "gaps, expected",
    [
        ([[1, 1.1, 0.9], [2, 2.1, 1.9]], "holds"),
        ([[1, 1.1, 0.9], [-2, -2.1, -1.9]], "contradicted"),
        ([[1, 1.1, 0.9], [2, -1, 1]], "within noise"),
        ([[0, 0, 0]], "within noise"),
        ([[1, 1.1, 0.9], []], "not run"),
        ([[9], [-9]], "no verdict from one seed: 1 of 2"),
    ],
)
def test_verdicts(gaps, expected):
    assert verdict(gaps).startswith(expected)


def test_paired_seeds_stand_beside_the_published_numbers_with_a_verdict():
    for seed, noise in enumerate([0, 1, 2]):  # unpaired, this noise would hide the gaps
        for arm, error in {"specialized": 4, "none": 4.2 + seed / 99, "standard": 4.5}.items():
            fake_run(Settings(dropout=ARMS[arm], seed=seed), error + noise)
    for run in EXPERIMENTS["figure5"]:
        fake_run(run, 7)
    text = page()
    assert "| cifar10 | densenet-bc-100 | **5.00 ± 1.00** (n=3) / 4.51 |" in text
    assert "densenet-bc-100, cifar10: specialized is best | holds | +0.21, +0.50 |" in text
    assert "| cifar10 | densenet-bc-76 | 4.94 | 5.21 | 5.56 |" in text
    assert "Table 2" not in text and "18 of the paper's 23 claims have no runs yet" in text
    assert "| 0.75 ± 0.00 | 0.50 ± 0.00 | 0.25 ± 0.00 |" in text
    figures = re.findall(
        r"\((report-densenet-bc-148-on-cifar10-9-images-at-8x8-300-epochs.png)\)", text
    )
    assert len(figures) == 1 and Path("runs", figures[0]).exists()


def test_only_a_finished_run_of_the_full_recipe_counts_and_only_once():
    fake_run(Settings(), 4, "a")
    fake_run(Settings(), 9, "b")
    fake_run(Settings(seed=1), 9, finished=False)
    fake_run(Settings(seed=2, train_size=100), 8)
    (fake_run(Settings(seed=3), 9) / "log.csv").write_text("epoch\n1\n")
    fake_run(Settings(seed=4, validate=True), 7)
    fake_run(Settings(seed=5), 6, parameters=1234)
    text = page()
    assert "300 epochs, validation | dropout | seeds | validation error |" in text
    assert "1,234 parameters" in text and "| specialized | 1 | 6.00 |" in text
    assert "| **4.00** (n=1) / 4.51 |" in text and "9.00" not in text
    assert "on cifar10, 100 images" in text and "| specialized | 1 | 8.00 |" in text
    assert "same settings and seed as a" in text and "unfinished, 299 of 300" in text
    assert "log.csv is damaged" in text


def test_a_log_that_a_spreadsheet_sorted_and_saved_reads_the_same():
    folder = fake_run(Settings(epochs=3), 4)
    before, log = storage.read_log(folder), folder / "log.csv"
    header, *rows = log.read_bytes().splitlines()
    log.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join([header, *reversed(rows)]))
    assert storage.read_log(folder) == before


def test_names_stay_text():
    settings = Settings(dataset=r"=<b>[x](y)|$\oops$ *a*.npz", epochs=2)
    fake_run(settings, 4)
    fake_run(replace(settings, seed=1), 4, "@_a|b_", finished=False)
    text = page()
    assert r"=\<b\>\[x\](y)\|\$\\oops\$ \*a\*.npz" in text and "<b>" not in text
    assert r"| @\_a\|b\_ |" in text
    row = next(csv.DictReader(Path("runs/report.csv").read_text().splitlines()))
    assert (row["run"], row["dataset"]) == ("'@_a|b_", f"'{settings.dataset}")


def test_runs_are_pooled_by_their_images_and_titles_say_what_differs():
    pets = Settings(dataset="pets", epochs=2)
    fake_run(pets, 4)
    fake_run(replace(pets, dataset="./pets/", seed=1), 6)
    fake_run(replace(pets, seed=2), 9, fingerprint="other")
    fake_run(replace(pets, lr=0.05), 9)
    fake_run(replace(pets, weight_decay=0), 9)
    text = page()
    titles = re.findall(r"## (densenet.*?) \|", text)
    assert "| specialized | 2 | 5.00 ± 1.41 |" in text and len(set(titles)) == len(titles) == 4
    assert "lr 0.05 |" in text and "weight_decay 0 |" in text
    assert len(list(Path("runs").glob("*.png"))) == 4


def test_linked_runs_count_and_a_broken_link_is_named():
    Path("disk").mkdir()
    fake_run(Settings(epochs=2), 4).rename("disk/one")
    fake_run(Settings(epochs=2, seed=1), 6).rename("two")
    for name, target in {"many": "../disk", "two": "../two", "loop": ".", "gone": "x"}.items():
        Path("runs", name).symlink_to(target)
    text = page()
    assert (
        "| specialized | 2 | 5.00" in text and "| gone | " in text and "same settings" not in text
    )


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_valid_text_is_spelled_out():
    name = os.fsdecode(b"caf\xe9")
    fake_run(Settings(dataset=name, epochs=2), 4, name)
    assert r"on caf\\udce9" in page()
    assert r"caf\udce9" in Path("runs/report.csv").read_text("utf-8")


@pytest.mark.parametrize("model", ["densenet-bc-76", "resnet-110"])
def test_runs_with_other_rates_are_not_pooled_and_never_stand_beside_the_paper(model):
    fake_run(Settings(model=model), 4)
    fake_run(Settings(model=model, seed=1), 8, rates=[0.1] * 300)
    text = page()
    assert "| **4.00** (n=1) /" in text and "| specialized | 1 | 8.00 |" in text
    assert "300 epochs (2) |" in text and "mean rate 0.1;" in text
    assert len(list(Path("runs").glob("*.png"))) == 2


def test_a_plain_run_is_shown_beside_its_twin_and_is_no_second_seed():
    fake_run(Settings(), 4, precision="bf16")
    fake_run(Settings(), 4.5, "control", precision="fp32 plain")
    text = page()
    assert "| specialized, plain | 1 | 4.50 |" in text and "Not counted" not in text
    assert "| specialized, plain minus specialized | 1 | +0.50 |" in text
    assert "| **4.00** (n=1) / 4.51 |" in text


def test_any_two_arms_that_share_seeds_get_their_paired_difference():
    short = Settings(epochs=2, dropout=None)
    for seed, error in enumerate([10, 20, 90]):
        fake_run(replace(short, seed=seed), error)
    for seed, error in enumerate([9, 17]):
        fake_run(replace(short, seed=seed, dropout=Scheme(schedule="v1")), error)
    fake_run(replace(short, seed=7, dropout=Scheme()), 5)
    text = page()
    assert "| pre-channel-v1 minus none | 2 | -2.00 ± 1.41 |" in text and text.count("minus") == 1


def test_the_largest_experiment_leads():
    for epochs in 2, 10, 3:
        fake_run(Settings(epochs=epochs), 4)
    assert re.findall(r"(\d+) epochs \|", page()) == ["10", "3", "2"]
