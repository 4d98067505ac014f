"""Stopping, resuming and refusing: nothing is ever lost."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from conftest import ROOT, TINY, interrupt, load, on_call, refusal, run
from PIL import Image

import train
from densenet import DenseNet
from harness import datasets, storage
from harness.flags import run_name
from harness.run import Run
from schedules import SCHEDULES
from study import results
from trained import load_run

RUN = Path("run")


def contents(folder=RUN):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def checkpoint(folder=RUN):
    return storage.read_checkpoint(folder, storage.read_config(folder))


def assert_same_runs(one, other):
    def read(folder):
        model, momentum, log, _ = checkpoint(Path(folder))
        logs = [row._replace(train_seconds=0) for row in log + storage.read_log(Path(folder))]
        return model, momentum, logs

    torch.testing.assert_close(read(one), read(other), atol=0, rtol=0)
    assert storage.read_config(Path(one)) == storage.read_config(Path(other))


@pytest.fixture
def half_done(monkeypatch):
    on_call(monkeypatch, train, "train_epoch", 3, interrupt)
    with pytest.raises(SystemExit):
        run()
    return contents()


@pytest.mark.parametrize("flags", [[], ["--plain"], ["--dropout=standard"]])
@pytest.mark.parametrize(
    "place",
    [
        (train.Tally, "add", 5),  # within the epoch before a rate drop
        (train.Tally, "add", 8),  # within the one after it
        (storage, "write_records", 3),  # between the checkpoint and the log
        (train, "reestimate_batchnorm", 1),  # after the last epoch
    ],
)
def test_an_interrupted_run_ends_bit_identical_to_an_unbroken_one(
    monkeypatch, capsys, flags, place, precision
):
    run("--out=unbroken", *flags)
    on_call(monkeypatch, *place, interrupt)
    with pytest.raises(SystemExit, match="130"):
        run(*flags)
    assert "The same command goes on" in capsys.readouterr().out
    run(*flags)
    assert_same_runs("run", "unbroken")


def test_so_does_a_killed_process_which_holds_its_folder_only_while_it_lives():
    flags = [*TINY, "--device=cpu", "--epochs=40", "--out=run"]
    script = (  # blocks in epoch 3, so that the kill cannot come too late
        "import train; from harness import devices, folded; folded.MIN_WORK = 0;"
        "devices.has_bf16 = lambda device: False; seed = train.start_stream;"
        "train.start_stream = lambda s, e: input('waiting\\n') if e == 3 else seed(s, e);"
        "train.main()"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", script, *flags], env=environment, **pipes
    ) as child:
        assert any(b"waiting" in line for line in child.stdout)
        assert "run is in use by another process" in refusal("--epochs=40")
        message = refusal("--epochs=7")  # "in use" comes before "other settings"
        assert "in use" in message and "run/.lock" in message and "move" not in message
        child.kill()
    run("--epochs=40")
    run("--epochs=40", "--out=unbroken")
    assert_same_runs("run", "unbroken")


def test_a_finished_run_says_that_nothing_was_trained_and_loads_no_data(monkeypatch, capsys):
    run()
    before, result = contents(), capsys.readouterr().out.splitlines()[-1]
    monkeypatch.delattr(datasets, "load")
    run()
    notice, again = capsys.readouterr().out.splitlines()
    assert contents() == before and "nothing was trained" in notice and again == result


def test_a_finished_run_without_its_checkpoint_is_no_success():
    run()
    (RUN / "checkpoint.pt").unlink()
    assert "checkpoint.pt is missing" in refusal()


def test_a_run_writes_only_to_the_folder_that_it_locked(monkeypatch):
    second = {}

    def move_and_start_another(*_):
        RUN.rename("moved")
        run("--epochs=1")
        second.update(contents())

    on_call(monkeypatch, train, "train_epoch", 3, move_and_start_another)
    assert "run was moved" in refusal()
    assert contents() == second
    run("--out=moved")
    assert len(storage.read_log(Path("moved"))) == 4


def test_growth_rate_and_weight_decay_are_used_recorded_and_named(monkeypatch):
    optimizers = []
    on_call(monkeypatch, train, "train_epoch", 1, lambda _, sgd, batches: optimizers.append(sgd))
    train.main([*TINY, "--device=cpu", "--epochs=1", "--growth-rate=5", "--weight-decay=0"])
    (folder,) = Path("runs").iterdir()
    assert "-growth_rate5-epochs1-weight_decay0.0-train_size80" in folder.name
    assert load_run(folder)[0].stem.out_channels == 10
    assert optimizers[0].param_groups[0]["weight_decay"] == 0


def test_the_names_of_run_folders_are_the_released_ones():
    own = train.Settings(dataset="a/pets.npz", test_set="b/new", validate=True, epochs=5)
    assert run_name(own) == "pets-densenet-bc-100-specialized-epochs5-test_set_new-validation-seed0"
    assert run_name(train.Settings()) == "cifar10-densenet-bc-100-specialized-seed0"
    changed = train.Settings(lr=0.2, batch_size=8, no_flip=True, image_size=9, dropout=None)
    name = "cifar10-densenet-bc-100-none-batch_size8-lr0.2-image_size9-no_flip-seed0-plain"
    assert run_name(changed, plain=True) == name


def test_vgg_trains_on_single_images_that_are_large_enough_for_its_batchnorm():
    sizes = "--train-size=4", "--test-size=1", "--batch-size=1", "--image-size=32"
    run("--model=vgg-16", *sizes, "--epochs=1", "--lr=0.001")
    assert checkpoint().model["1.num_batches_tracked"] == 4


def test_vgg_trains_when_one_image_is_left_over():
    run("--model=vgg-16", "--train-size=9", "--batch-size=8", "--epochs=1", "--lr=0.001", "--plain")
    assert checkpoint().model["1.num_batches_tracked"] == 1


def test_a_full_disk_keeps_the_previous_checkpoint_and_log(half_done, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    on_call(monkeypatch, os, "fsync", 1, full)
    assert "checkpoint.pt: No space left" in refusal()
    assert contents() == half_done


@pytest.mark.parametrize("key", ["stem.weight", "exits.2.0.running_var"])
def test_a_non_finite_loss_or_buffer_keeps_the_last_good_checkpoint(half_done, monkeypatch, key):
    def overflow(run, network, optimizer, row):
        network.state_dict()[key].fill_(torch.inf)

    on_call(monkeypatch, Run, "save_epoch", 1, overflow)
    assert "non-finite in epoch 3" in refusal()
    assert contents() == half_done


def test_a_run_that_fails_in_its_first_epoch_leaves_its_folder_free():
    assert "non-finite in epoch 1" in refusal("--lr=1e30")
    assert not RUN.exists()


def flip_a_weight(data):
    start = data.index(checkpoint().model["stem.weight"].numpy().tobytes())
    return data[:start] + bytes([data[start] ^ 1]) + data[start + 1 :]


@pytest.mark.parametrize(
    "file, damage",
    [
        ("checkpoint.pt", lambda data: data[: len(data) // 2]),
        ("checkpoint.pt", flip_a_weight),
        ("checkpoint.pt", None),
        ("config.json", lambda data: data[:50]),
        ("config.json", lambda data: data.replace(b'"format": 1', b'"format": 99')),
        ("config.json", None),
    ],
)
def test_a_damaged_or_missing_file_is_named_and_nothing_is_overwritten(half_done, file, damage):
    (RUN / file).write_bytes(damage(half_done[file])) if damage else (RUN / file).unlink()
    before = contents()
    assert file in refusal()
    assert contents() == before


def test_a_checkpoint_cannot_run_code(half_done):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"model": Payload(), "momentum": {}, "log": []}, RUN / "checkpoint.pt")
    assert "damaged" in refusal() and not Path("ran").exists()


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--epochs=5", "epochs 4, not 5"),
        ("--schedule=v1", "dropout specialized, not pre-channel-v1"),
        ("--model=densenet-bc-147", "142 or 148"),
        ("--model=densenet-bc-10000", "1000 or less"),
        ("--out=new --growth-rate=1000000", "lower the depth or --growth-rate"),
        ("--weight-decay=0.001", "weight_decay 0.0001, not 0.001"),
        ("--weight-decay=-1", "--weight-decay must be 0 or more"),
        ("--model=vgg-16 --growth-rate=24", "no --growth-rate"),
        ("--out=new --test-set=.", "goes with a folder"),
        ("--model=lenet", "unknown model 'lenet'"),
        ("--min-survival=0", "(0, 1]"),
        ("--dropout=standard --schedule=v3", "needs location pre"),
        ("--dropout=none --granularity=unit", "no meaning"),
        ("--model=vgg-16 --dropout=standard", "none or specialized"),
        ("--batch-size=0", "--batch-size must be positive"),
        ("--lr=1e39", "--lr must be positive and below"),
        ("--seed=-1", "--seed must be"),
        ("--device=cuda:99", "no device 'cuda:99'"),
        ("--out=new --train-size=5000", "has 797"),
        ("--out=new --image-size=4", "8 or more"),
        ("--out=new --dataset=mnist", "there is no 'mnist'"),
    ],
)
def test_bad_settings_get_one_line_that_names_the_cause(half_done, flags, cause):
    assert cause in refusal(*flags.split())
    assert contents() == half_done and not Path("new").exists()


def test_a_batch_too_large_for_memory_is_refused_before_the_first_step(monkeypatch, precision):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=4 * 10**8))
    run("--image-size=33", "--epochs=1", "--out=fits")
    assert "lower --batch-size or --image-size" in refusal("--image-size=224")


def test_a_fast_path_checkpoint_fits_the_plain_model_and_resumes_on_the_plain_path(half_done):
    checkpoint = torch.load(RUN / "checkpoint.pt", weights_only=True)
    DenseNet(10, in_channels=1).load_state_dict(checkpoint["model"])
    run("--plain")
    assert storage.read_config(RUN).machines[1].precision == "fp32 plain"


def test_a_loaded_run_classifies_image_files_with_its_logged_error():
    run("--plain", "--epochs=30", "--dropout=none", "--batch-size=16")
    model, read, classes = load_run("run")
    data = load("digits", test_size=40)
    files = [f"{number}.png" for number in range(40)]
    for image, file in zip(data.test_images, files, strict=True):
        Image.fromarray(image[..., 0].numpy()).save(file)
    assert torch.equal(read(files)[7:8], read("7.png")) and len(read(Path().glob("*.png"))) == 40
    guesses = torch.tensor([int(classes[best]) for best in model(read(files)).argmax(1)])
    wrong = (guesses != data.test_labels).sum().item()
    assert 100 * wrong / 40 == storage.read_log(RUN)[-1].test_error < 80


def test_a_folder_of_format_1_opens_and_resumes():
    """tests/format1 was stopped after 2 of 4 epochs. It must never be regenerated."""
    shutil.copytree(Path(__file__).parent / "format1", RUN)
    assert json.loads((RUN / "config.json").read_text())["format"] == 1
    before = storage.read_log(RUN)
    assert load_run(RUN)[2] == list("0123456789")
    run()
    assert len(before) == 2 and storage.read_log(RUN)[:-2] == before


def refusals_of_both():
    """Neither a run nor `load_run` accepts the folder, and it stays as it is."""
    before = contents()
    with pytest.raises(ValueError) as error:
        load_run(RUN)
    assert "--out" not in str(error.value) and str(error.value) in refusal()
    assert contents() == before
    return str(error.value)


def as_released(folder):
    """Before version 0.3.0, a checkpoint had these three entries."""
    stored = torch.load(folder / "checkpoint.pt")
    torch.save({key: stored[key] for key in ("model", "momentum", "log")}, folder / "checkpoint.pt")


@pytest.mark.parametrize("files", [["checkpoint.pt"], ["checkpoint.pt", "log.csv"]])
def test_another_arms_checkpoint_is_refused(half_done, files):
    run("--dropout=none", "--out=none")
    for file in files:
        shutil.copy(Path("none", file), RUN)
    assert "another run than config.json" in refusals_of_both()


def test_so_is_one_of_an_earlier_release_which_only_its_log_gives_away(half_done):
    run("--dropout=none", "--out=none")
    shutil.copy("none/checkpoint.pt", RUN)
    as_released(RUN)
    assert "another run than log.csv" in refusals_of_both()


@pytest.mark.parametrize("is_released", [False, True])
def test_a_finished_run_with_a_half_way_checkpoint_is_refused(half_done, is_released):
    run()
    (RUN / "checkpoint.pt").write_bytes(half_done["checkpoint.pt"])
    if is_released:
        as_released(RUN)
    assert "is of epoch 2, but config.json is of a finished run" in refusals_of_both()


def test_a_folder_without_weights_says_so(half_done):
    (RUN / "checkpoint.pt").unlink()
    assert "run has no weights" in refusals_of_both()


def test_a_finished_run_that_lost_its_log_is_still_reported():
    run()
    (before,), _ = results.read_all(RUN)
    (RUN / "log.csv").unlink()
    (after,), _ = results.read_all(RUN)
    assert after.scores == pytest.approx(before.scores) and len(after.log) == 4


def machines():
    return [(m.precision, m.epochs) for m in storage.read_config(RUN).machines]


def test_machines_are_those_that_trained_the_epochs_of_the_result(half_done, monkeypatch):
    for call in 1, 2:  # a start that trains nothing, then one that trains epoch 3
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            on_call(patch, train, "train_epoch", call, interrupt)
            run("--plain")
    (RUN / "config.json").write_bytes(half_done["config.json"])  # as if a copy had missed it
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        on_call(patch, train, "reestimate_batchnorm", 1, interrupt)
        run()
    run("--plain")  # only finishes
    assert machines() == [("fp32", [1, 2]), ("fp32 plain", [3, 3]), ("fp32", [4, 4])]


def test_a_machine_whose_epochs_were_undone_is_not_listed(half_done, monkeypatch):
    on_call(monkeypatch, train, "train_epoch", 2, interrupt)
    with pytest.raises(SystemExit):
        run("--plain")
    (RUN / "checkpoint.pt").write_bytes(half_done["checkpoint.pt"])
    run()
    assert machines() == [("fp32", [1, 4])]


def test_a_run_with_other_rates_is_neither_resumed_nor_called_finished(half_done, monkeypatch):
    run("--out=finished")
    monkeypatch.setattr(train, "learning_rate", lambda settings, epoch, _: 0.1 / (epoch + 1))
    assert "other learning rates" in refusal() and contents() == half_done
    assert "other learning rates" in refusal("--out=finished")


def test_a_run_with_a_schedule_that_is_gone_names_it(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(SCHEDULES, "mine", SCHEDULES["v1"])
        run("--schedule=mine")
    with pytest.raises(ValueError, match="unknown schedule 'mine'"):
        load_run(RUN)


def test_exhausted_memory_ends_in_a_message(monkeypatch):
    on_call(monkeypatch, train, "train_epoch", 1, lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "out of memory" in refusal()
