import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from conftest import ROOT

import train
from harness import cifar, flags, storage
from harness.flags import run_name
from study import bench, runner
from study.__main__ import main as reproduce
from study.paper import EXPERIMENTS
from train import Settings

TINY = Settings(dataset="digits", model="densenet-bc-10", epochs=4, train_size=20, test_size=20)
SCRIPT = ["bash", ROOT / "reproduce.sh"]
WITH_THIS_PYTHON = {"PYTHON": sys.executable}


def parse(line):
    """The settings that a listed command gives to train.py, and its other flags."""
    words = shlex.split(line)
    assert words[:2] == [sys.executable, train.__file__]
    parser = argparse.ArgumentParser()
    flags.add(parser, Settings)
    parser.add_argument("--out")
    args = parser.parse_args(words[2:])
    return flags.apply(args, Settings()), args


def test_the_script_lists_one_runnable_command_per_run_beside_a_users_own_train_py():
    Path("train.py").write_text("raise SystemExit('not ours')")
    command = [*SCRIPT, "all", "--list", "--seeds=2", "--out=it's $(here)"]
    listed = subprocess.check_output(command, env=os.environ | WITH_THIS_PYTHON, text=True)
    runs = [replace(run, seed=seed) for seed in (0, 1) for run in EXPERIMENTS["all"]]
    for line, run in zip(listed.splitlines(), runs, strict=True):
        settings, args = parse(line)
        assert settings == run and args.out == f"{Path.cwd()}/it's $(here)/{run_name(run)}"


@pytest.mark.parametrize(
    "arguments, count, holds",
    [
        ("table1 --model densenet-bc-76 --dataset cifar10", 3, lambda s, _: "76" in s.model),
        ("all --plain", 44, lambda _, args: args.plain and args.out.endswith("-plain")),
        ("demo --epochs 5 --weight-decay 0", 3, lambda s, _: (s.epochs, s.weight_decay) == (5, 0)),
        ("demo --seed 7 --seeds 2", 6, lambda s, _: s.seed in (7, 8)),
        ("demo --min-survival .8", 3, lambda s, _: not s.dropout or s.dropout.min_survival == 0.8),
        ("demo --schedule v1", 2, lambda s, _: not s.dropout or s.dropout.schedule == "v1"),
        ("demo --dropout none", 1, lambda s, _: s.dropout is None),
        ("all --growth-rate 24", 28, lambda s, _: s.growth_rate == 24),
        ("quick --validate --device cpu", 3, lambda s, args: s.validate and args.device == "cpu"),
    ],
)
def test_a_flag_applies_to_the_whole_set_and_equal_runs_collapse(capsys, arguments, count, holds):
    reproduce([*arguments.split(), "--list"])
    lines = capsys.readouterr().out.splitlines()
    assert len(set(lines)) == len(lines) == count
    assert all(holds(*parse(line)) for line in lines)


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("demo --epochs 0", "--epochs must be positive"),
        ("report --epochs 5", "takes no settings"),
        ("report --list", "--list goes with a set of runs"),
        ("figures --list", "--list goes with a set of runs"),
        ("demo --seeds 0", "--seeds must be positive"),
        ("report", "no runs in runs"),
        ("all --gpus 0 --device cpu", "either"),
    ],
)
def test_a_meaningless_command_is_refused(arguments, cause):
    with pytest.raises(SystemExit, match=cause):
        reproduce(arguments.split())
    assert not os.listdir()


def test_a_grid_goes_on_past_a_failed_run_names_it_and_then_skips_finished_runs(monkeypatch, capfd):
    broken = replace(TINY, lr=1e30)
    monkeypatch.setitem(EXPERIMENTS, "demo", [broken, TINY])
    with pytest.raises(SystemExit) as stop:
        reproduce(["demo"])
    assert stop.value.code == f"error: 1 of 2 runs failed: {run_name(broken)}"
    out, errors = capfd.readouterr()
    assert "non-finite" in errors and "epoch 1/4" not in out
    final = storage.read_config(Path("runs", run_name(TINY))).final
    assert f"{final.test_error:.2f}" in Path("runs/report.md").read_text("utf-8")

    monkeypatch.setitem(EXPERIMENTS, "demo", [TINY])
    monkeypatch.delattr(runner.Job, "command")
    reproduce(["demo"])
    out = " ".join(capfd.readouterr().out.split())
    assert "nothing is trained" in out and f"| {final.test_error:.2f} |" in out
    assert "| block output | 0.50 | 0.67 | 0.83 | 1.00 |" in out
    assert "| pre-dropout, v3 (specialized) | 0% | 0% | 0% | 0% |" in out
    assert "took 4 steps, against the paper's 234,600" in out and "Seeds: 1." in out
    assert f"| {final.test_error_reestimated:.2f} |" in out and "variance shift" in out


def test_a_finished_run_with_a_damaged_log_does_not_cost_the_others_their_table(
    monkeypatch, capsys
):
    runs = [TINY, replace(TINY, dropout=None)]
    for settings in runs:
        train.main([*flags.spell(settings), "--device=cpu"])
    Path("runs", run_name(TINY), "log.csv").write_text("epoch;lr\n1;0,1\n")
    monkeypatch.setitem(EXPERIMENTS, "demo", runs)
    reproduce(["demo"])
    out, errors = capsys.readouterr()
    assert "| none " in out and errors.count("log.csv is damaged") == 1


def stand_ins(monkeypatch, script, runs):
    """Jobs that run a script, with their seed and device as arguments."""

    def command(job, device):
        return [sys.executable, "-c", script, str(job.settings.seed), device]

    monkeypatch.setattr(runner.Job, "command", command)
    return [runner.Job(run, False, Path("data"), Path("runs")) for run in runs]


WAIT_FOR = """
import os, sys, time
def wait_for(*files):
    deadline = time.time() + 60
    while not all(map(os.path.exists, files)):
        assert time.time() < deadline
        time.sleep(0.01)
"""


def test_each_gpu_has_one_run_at_a_time_even_if_the_report_cannot_be_written(monkeypatch, capsys):
    script = f"""{WAIT_FOR}
card = sys.argv[2][-1]
os.mkdir(card)  # fails if the card is taken
open("used" + card, "w")
wait_for("used0", "used1")
os.mkdir("done" + sys.argv[1])
os.rmdir(card)
"""

    def locked_by_a_spreadsheet(root):
        raise PermissionError("report.csv")

    monkeypatch.setattr(runner.report, "write", locked_by_a_spreadsheet)
    jobs = stand_ins(monkeypatch, script, [replace(TINY, seed=seed) for seed in range(5)])
    assert runner.run_all(jobs, ["cuda:0", "cuda:1"]) == []
    assert len(list(Path().glob("done*"))) == 5
    assert "report was not written: report.csv" in capsys.readouterr().err


@pytest.mark.parametrize(
    "cores, gigabytes, runs, share",
    [(2, 16, 3, (3, 1)), (8, 16, 3, (3, 2)), (4, 16, 44, (4, 1)), (8, 5, 44, (2, 4))]
    + [(8, 1, 3, (1, 8)), (2, 16, 1, (1, 2))],
)
def test_cpu_runs_share_the_cores_and_the_memory(monkeypatch, cores, gigabytes, runs, share):
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    memory = SimpleNamespace(available=gigabytes * 10**9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert runner.cpu_share(runs) == share


def test_cpu_runs_really_go_side_by_side_on_their_share(monkeypatch):
    script = f"""{WAIT_FOR}
open(sys.argv[1] + "-on-" + os.environ["OMP_NUM_THREADS"], "w")
wait_for("0-on-5", "1-on-5", "2-on-5")
"""
    monkeypatch.setattr(runner, "cpu_share", lambda runs: (runs, 5))
    jobs = stand_ins(monkeypatch, script, [replace(TINY, seed=seed) for seed in range(3)])
    assert runner.run_all(jobs, ["cpu"]) == []


def test_a_failed_download_is_tried_once_and_the_other_runs_go_on(monkeypatch, capsys):
    attempts, urlopen = [], cifar.urlopen
    monkeypatch.setattr(cifar, "urlopen", lambda url, **_: attempts.append(url) or urlopen(url))
    jobs = stand_ins(monkeypatch, "open('ran', 'w')", [*EXPERIMENTS["quick"], TINY])
    assert runner.run_all(jobs, ["cpu"]) == jobs[:3]
    assert len(attempts) == 1 and Path("ran").exists()
    assert capsys.readouterr().err.count("the download failed") == 1


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP], ids=lambda stop: stop.name)
def test_a_signal_to_the_grid_stops_its_runs(stop, capfd):
    command = [*SCRIPT, "demo", "--dropout=none", "--model=densenet-bc-10", "--epochs=100000"]
    heed = partial(signal.signal, stop, signal.SIG_DFL)  # the tests may run under nohup
    with subprocess.Popen(command, env=os.environ | WITH_THIS_PYTHON, preexec_fn=heed) as grid:
        while not list(Path().glob("runs/*/log.csv")):
            assert grid.poll() is None
            time.sleep(0.1)
        children = psutil.Process(grid.pid).children(recursive=True)
        grid.send_signal(stop)
    left_behind = [child for child in children if child.is_running()]
    for child in left_behind:
        child.kill()
    assert len(children) == 1 and not left_behind and grid.returncode == 130
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("python", ["gone", "too-old"])
def test_a_venv_whose_python_is_of_no_use_is_made_again(python):
    for name in "reproduce.sh", "pyproject.toml":
        shutil.copy(ROOT / name, name)
    Path(".venv/bin").mkdir(parents=True)
    Path("too-old").write_text('#!/bin/sh\n[ "$1" = -c ] && [ -z "$2" ]')  # it only starts
    Path(".venv/bin/python").symlink_to(Path(python).absolute())
    shutil.copy("pyproject.toml", ".venv/installed.toml")
    # A stand-in for Python, whose venv holds a Python that prints its arguments.
    Path("python3").write_text('#!/bin/sh\n[ "$2" = venv ] || exit 0\nmkdir "$3" && cp -R bin "$3"')
    Path("bin").mkdir()
    Path("bin/python").write_text('#!/bin/sh\n[ "$1" = -c ] || echo "$@"\n')
    for program in "python3", "bin/python", "too-old":
        Path(program).chmod(0o755)
    environment = os.environ | {"PYTHON": "", "PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    for installs in True, False:
        done = subprocess.run(["bash", "reproduce.sh"], env=environment, capture_output=True)
        assert done.stdout == b"-P -m study\n" and (b"pip install" in done.stderr) == installs


def test_a_named_python_that_is_of_no_use_is_refused():
    done = subprocess.run(SCRIPT, env=os.environ | {"PYTHON": "false"}, capture_output=True)
    assert done.returncode == 1 and b"Python 3.15 or later" in done.stderr


def test_a_slurm_task_runs_its_line_and_fails_beyond_the_list():
    Path("grid.txt").write_text("mkdir one\nmkdir 'two $(words)'\n")

    def task(number):
        environment = os.environ | {"SLURM_ARRAY_TASK_ID": str(number)}
        return subprocess.run(["bash", ROOT / "slurm.sh", "grid.txt"], env=environment).returncode

    assert task(2) == 0 and task(3) != 0
    assert sorted(os.listdir()) == ["grid.txt", "two $(words)"]


def test_the_benchmark_times_the_step_of_train_py():
    settings = replace(TINY, image_size=8, batch_size=4)
    ours = bench.Contender("ours", settings, torch.device("cpu"), False)
    before = ours.model.model.stem.weight.detach().clone()
    assert ours.time_steps(2) > 0 and bench.train_epoch is train.train_epoch
    assert ours.model.model.exits[2][0].num_batches_tracked == 3 + 2
    assert not torch.equal(ours.model.model.stem.weight, before)
