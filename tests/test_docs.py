"""The docs' examples print what their comments say, and their figures come from the logs."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from conftest import ROOT, assert_rate

import train
from densenet import DenseNet
from harness import storage
from harness.flags import run_name
from schedules import v3
from study import figures, report
from trained import load_run

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
METHOD, *EXAMPLES = [
    code
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
]


def test_the_readmes_dense_block_is_the_method():
    exec(METHOD, names := {})
    ones, seen = torch.ones(30_000, 2, 2, 1), []
    seen.append(names["dense_block"](ones, [lambda x: seen.append(x) or ones] * 4))
    assert len(seen) == 5
    for j, x in enumerate(seen, 1):
        assert torch.equal(x[:, :, 0], x[:, :, 1])
        for i in range(j):
            assert_rate(x[:, 2 * i, 0] > 0, v3(i, j, 4))
            assert x[:, 2 * i].max().item() == pytest.approx(1 / v3(i, j, 4))


@pytest.mark.parametrize("code", EXAMPLES, ids=lambda code: code.splitlines()[-1])
def test_each_example_prints_what_its_last_comments_say(code, capsys):
    if folder := re.search(r'load_run\("(.*)"\)', code):  # a shorter form of the demo's run
        flags = "--dataset=digits --model=densenet-bc-22 --dropout=none --epochs=20 --device=cpu"
        train.main([*flags.split(), f"--out={folder[1]}"])
        capsys.readouterr()
    exec(code, {})
    expected = re.search(r"(^# .*\n)+\Z", code, re.MULTILINE)[0]
    assert capsys.readouterr().out == expected.replace("# ", "")


def test_each_link_leads_to_a_file():
    for page in [*PAGES, *ROOT.glob("results/*.md")]:
        prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
        for link in re.findall(r"\]\((?!https:)([^)#]+)", prose):
            assert (page.parent / link).exists(), f"{page.name}: {link}"


def test_the_committed_report_is_what_the_committed_logs_give():
    shutil.copytree(ROOT / "results", "results", ignore=shutil.ignore_patterns("report*"))
    report.write(Path("results"))
    for name in "results/report.md", "results/report.csv":
        assert Path(name).read_text("utf-8") == (ROOT / name).read_text("utf-8")


def test_one_command_draws_the_lessons_pictures_beside_the_runs():
    flags = "--dataset=digits --model=densenet-bc-10 --epochs=1 --device=cpu"
    train.main(flags.split())
    figures.draw_all(Path("runs"))
    drawn = {path.stem.split("-")[0] for path in Path("runs/figures").iterdir()}
    assert drawn == {path.stem for path in (ROOT / "docs/figures").glob("*.png")}


def test_the_reuse_map_has_a_row_per_consumer_and_a_column_per_source():
    model = DenseNet(22)
    weight = model.blocks[1].layers[2][2].weight.data  # consumer 3 reads 30 + 12 + 12 channels
    weight.zero_()[:, 30:42] = -1
    expected = torch.tensor([0, 54 / 12, 0, torch.nan])
    torch.testing.assert_close(figures.reuse_map(model)[2], expected, equal_nan=True)


def test_the_shipped_run_opens_and_its_three_files_are_of_one_epoch():
    folder = ROOT / "results/1-paper" / run_name(train.Settings(model="densenet-bc-76"))
    model, _, classes = load_run(folder)
    assert model(torch.zeros(1, 3, 32, 32)).isfinite().all() and classes[0] == "airplane"
    config = storage.read_config(folder)
    epochs = len(storage.read_checkpoint(folder, config).log)
    trained = [epoch for m in config.machines for epoch in range(m.epochs[0], m.epochs[1] + 1)]
    assert trained == [row.epoch for row in storage.read_log(folder)] == [*range(1, epochs + 1)]
