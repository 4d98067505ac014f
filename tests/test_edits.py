"""What a user changes in train.py alone is trained, recorded and resumed."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT, TINY, interrupt, on_call, run

from harness import folded, speed, storage

FLAGS = [*TINY, "--device=cpu", "--epochs=4"]


def edited(old, new):
    source = (ROOT / "train.py").read_text("utf-8")
    assert source.count(old) == 1
    Path("mine.py").write_text(source.replace(old, new), "utf-8")
    spec = importlib.util.spec_from_file_location("mine", "mine.py")
    module = sys.modules["mine"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def weights(folder):
    return torch.load(Path(folder, "checkpoint.pt"))["model"]


@pytest.mark.parametrize("path", ["plain", "folded", "eager", "compiled"])
def test_gradient_clipping_takes_effect_on_every_path(monkeypatch, capsys, precision, path):
    if path in ("eager", "compiled"):
        monkeypatch.setattr(folded, "MIN_WORK", float("inf"))
    if path == "compiled":  # test_speed.py has the real compiler
        monkeypatch.setattr(speed, "COMPILED_DEVICES", ["cpu"])
        monkeypatch.setattr(torch, "compile", lambda model, **_: model)
    clip = "nn.utils.clip_grad_norm_(model.parameters(), 1e-4)\n        optimizer.step()"
    mine, first = edited("optimizer.step()", clip), []
    on_call(monkeypatch, mine, "make_optimizer", 1, lambda m, _: first.extend(m.parameters()))
    on_call(monkeypatch, mine, "train_epoch", 1, lambda *_: first.append(first[0].detach().clone()))
    mine.main([*FLAGS, "--weight-decay=0", "--out=run", *["--plain"] * (path == "plain")])
    assert 0 < (weights("run")["stem.weight"] - first[-1]).norm() < 8 * 0.1 * 1e-4 * 10
    assert "Training without" not in capsys.readouterr().err


def test_another_optimizer_resumes_to_the_same_weights_and_the_run_names_its_code(monkeypatch):
    mine = edited("    return SGD(", "    return torch.optim.Adam(model.parameters())\n    SGD(")
    mine.main([*FLAGS, "--out=unbroken"])
    on_call(monkeypatch, mine, "train_epoch", 3, interrupt)
    with pytest.raises(SystemExit):
        mine.main([*FLAGS, "--out=resumed"])
    mine.main([*FLAGS, "--out=resumed"])
    torch.testing.assert_close(weights("resumed"), weights("unbroken"), atol=0, rtol=0)
    run()
    codes = [storage.read_config(Path(f)).machines[0].code for f in ("run", "resumed", "unbroken")]
    assert codes[0] != codes[1] == codes[2]


def test_the_usage_pages_new_setting_has_a_flag_a_name_a_record_and_a_place_in_the_report():
    for path in ROOT.glob("*.py"):
        shutil.copy(path, ".")
    for package in "harness", "study":
        shutil.copytree(ROOT / package, package)
    earlier = "runs/digits-densenet-bc-10-specialized-epochs4-train_size80-test_size40-seed0"
    run(f"--out={earlier}")
    source = Path("train.py").read_text("utf-8")
    diff = re.search(r"```diff\n(.*?)```", (ROOT / "docs/usage.md").read_text("utf-8"), re.DOTALL)
    for anchor, added in re.findall(r"^ (.*\n)((?:\+.*\n)+)", diff[1], re.MULTILINE):
        assert source.count(anchor) == 1
        source = source.replace(anchor, anchor + re.sub(r"(?m)^\+", "", added))
    Path("train.py").write_text(source, "utf-8")

    script = "from study.__main__ import main; import sys, train; train.main(sys.argv[1:]);"
    script += "main(['demo', '--dropout=specialized', '--cosine', *sys.argv[1:]])"
    environment = os.environ | {"PYTHONPATH": str(Path.cwd())}
    out = subprocess.check_output([sys.executable, "-c", script, *FLAGS], env=environment)
    assert b"already finished" in out, "the earlier run takes the default"
    (new,) = Path("runs").glob("*-cosine-*seed0")
    assert storage.read_config(new).settings["cosine"] is True
    assert [row.lr for row in storage.read_log(new)] == [0.1, 0.0853553, 0.05, 0.0146447]
    titles = re.findall("## densenet.*, 4 epochs(.*)", Path("runs/report.md").read_text("utf-8"))
    assert sorted(titles) == ["", ", cosine"]


@pytest.mark.parametrize(
    "line, flag, value",
    [
        ("nesterov: bool = True", "--no-nesterov", False),
        ("clip: float | None = None", "--clip=0.5", 0.5),
        ("loss: str = 'plain'", "--loss=a/b", "a/b"),
    ],
)
def test_a_bare_field_of_any_simple_type_is_a_setting(line, flag, value):
    mine = edited("    seed: int", f"    {line}\n    seed: int")
    mine.main([*FLAGS, flag])
    (folder,) = Path("runs").iterdir()
    name, settings = line.split(":")[0], storage.read_config(folder).settings
    assert name in folder.name and settings[name] == value
    assert flag in mine.flags.spell(mine.Settings(**settings))
