"""Data as people save it gives the same tensors as clean data, or a message with the cause."""

import json
import shutil
import struct
import unicodedata
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from conftest import TINY, interrupt, load, on_call, refusal, run
from PIL import Image

import train
from harness import pixels, storage
from study import report
from study.__main__ import main as reproduce
from trained import load_run

COLOUR = np.random.default_rng(0).integers(256, size=(18, 10, 12, 3), dtype=np.uint8)
GREY = COLOUR[..., 0]
CLASSES = ["café au lait", "tea", "water"]
LABELS = np.array([0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 0, 1, 1])  # the last 3: test


def assert_holds(data, images, labels=LABELS):
    assert np.array_equal(torch.cat([data.train_images, data.test_images]).squeeze(3), images)
    assert torch.cat([data.train_labels, data.test_labels]).tolist() == labels.tolist()


def png(image, path):
    image.save(f"{path}.png")


def folder(images=COLOUR, save=png, test="test"):
    for number, (image, label) in enumerate(zip(images, LABELS, strict=True)):
        place = Path("set", "train" if number < 15 else test, CLASSES[label])
        place.mkdir(parents=True, exist_ok=True)
        save(Image.fromarray(image), place / f"photo {number:02}")
    return Path("set")


def npz(x=COLOUR, y=LABELS, **arrays):
    split = {"x_train": x[:15], "y_train": y[:15], "x_test": x[15:], "y_test": y[15:]}
    np.savez("set.npz", **{k: v for k, v in (split | arrays).items() if v is not None})
    return "set.npz"


def rotated(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(f"{path}.png", exif=exif)


def mixed(image, path):
    image.save(f"{path}.{['PNG', 'Bmp', 'TIF', 'ppm'][int(path.name[-2:]) % 4]}")


def sixteen_bit(suffix):
    return lambda i, path: Image.fromarray(np.asarray(i).astype(np.uint16) * 257).save(
        f"{path}{suffix}"
    )


@pytest.mark.parametrize(
    "images, save",
    [
        (COLOUR, png),
        (COLOUR, mixed),
        (COLOUR, rotated),
        (COLOUR, lambda image, path: png(image.convert("RGBA"), path)),
        (COLOUR, lambda image, path: png(image.quantize(256, Image.Quantize.MEDIANCUT), path)),
        (COLOUR, lambda image, path: image.convert("CMYK").save(f"{path}.tiff")),
        (GREY, png),
        (GREY, lambda image, path: png(image.convert("RGB"), path)),
        (GREY, lambda image, path: png(image.convert("LA"), path)),
        (GREY, sixteen_bit(".png")),
        (GREY, sixteen_bit(".pgm")),
    ],
)
def test_image_formats_and_modes_give_the_same_pixels(images, save):
    data = load(folder(images, save))
    assert_holds(data, images)
    assert data.summary.classes == CLASSES  # one of which has no test images


def test_hidden_files_and_decomposed_accents_change_nothing():
    root = folder(test="Val")
    photo = next(root.rglob("*.png"))
    for litter in ".ipynb_checkpoints/a.png", "tea/.ipynb_checkpoints/a.png", "__MACOSX/tea/a.png":
        (root / "train" / litter).parent.mkdir(parents=True)
        shutil.copy(photo, root / "train" / litter)
    for litter in ".DS_Store", "tea/._photo 05.png", "tea/Thumbs.db", "desktop.ini":
        (root / "train" / litter).write_text("not an image")
    (root / "Val" / CLASSES[0]).rename(root / "Val" / unicodedata.normalize("NFD", CLASSES[0]))
    assert_holds(load(root), COLOUR)


def test_splits_may_have_longer_names_but_must_be_unambiguous():
    root = folder(test="Testing")
    (root / "train").rename(root / "seg_train")
    assert_holds(load(root), COLOUR)
    (root / "Testing").rename(root / "holdout")
    with pytest.raises(ValueError, match="is set/holdout the test set.*--test-set"):
        load(root)
    assert_holds(load(root, test_set="set/holdout"), COLOUR)
    (root / "seg_train").rename("fit")
    assert_holds(load("fit", test_set="set/holdout"), COLOUR)
    with pytest.raises(ValueError, match="is the training folder"):
        load("fit", test_set="./fit/")


def test_a_class_may_be_called_train():
    (folder() / "train/tea").rename("set/train/train")
    assert load("set/train").summary.classes == [CLASSES[0], "train", "water"]


def test_transparency_is_white():
    Image.new("RGBA", (8, 8), (9, 9, 9, 0)).save("clear.png")
    assert (pixels.read_files(["clear.png"], (8, 8), None, True)[0] == 255).all()


def test_mixed_sizes_are_scaled_and_cropped_to_the_usual_size_or_to_32():
    root = folder()
    Image.new("RGB", (50, 90), "red").save(root / "train/tea/photo 05.png")
    expected = COLOUR.copy()
    expected[5] = 255, 0, 0
    assert_holds(load(root), expected)
    assert load(root, image_size=16).train_images.shape == (15, 16, 16, 3)
    folder(save=lambda image, path: png(image.resize((20 + int(path.name[-2:]), 20)), path))
    assert load(root).train_images.shape == (15, 32, 32, 3)


def test_class_folders_alone_are_split_by_class_and_always_the_same_way():
    data = load(folder() / "train")
    assert data.test_labels.tolist() == [0, 1, 2] and data.train_labels.bincount().tolist() == [
        4,
        4,
        4,
    ]
    assert len(torch.cat([data.train_images, data.test_images]).unique(dim=0)) == 15
    assert load(Path("set").rename("moved") / "train").summary == data.summary


def test_a_subset_keeps_every_class():
    assert load(folder(), train_size=6).train_labels.tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    "file, cause",
    [
        ("train/tea/cut.png", "cannot read the image set/train/tea/cut.png"),
        ("train/tea/phone.HEIC", "cannot read the image set/train/tea/phone.HEIC"),
        ("test/beer/a.png", "class 'beer' of set/test has no training images"),
        ("test/loose.png", "loose.png is in no class folder"),
    ],
)
def test_a_fault_in_a_folder_is_named(file, cause):
    path = folder() / file
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(Path("set/train/tea/photo 05.png").read_bytes()[:200])
    with pytest.raises(ValueError, match=cause):
        load("set")


@pytest.mark.parametrize(
    "x, clean",
    [
        (COLOUR.transpose(0, 3, 1, 2), COLOUR),
        (np.asfortranarray(COLOUR), COLOUR),
        (COLOUR / 255, COLOUR),
        ((COLOUR / 255 * 1.000001).astype(np.float16), COLOUR),
        (COLOUR / 127.5 - 1, COLOUR),
        (COLOUR.astype(np.float32), COLOUR),
        (COLOUR.astype(np.int64), COLOUR),
        (COLOUR.astype(np.uint16) * 257, COLOUR),
        (np.pad(COLOUR, [(0, 0)] * 3 + [(0, 1)], constant_values=255), COLOUR),
        (GREY, GREY),
        (GREY[:, None], GREY),
        (GREY[..., None].repeat(3, 3), GREY),
    ],
)
def test_array_layouts_and_types_give_the_same_pixels(x, clean):
    assert_holds(load(npz(x)), clean)


@pytest.mark.parametrize(
    "y",
    [
        LABELS[:, None],
        LABELS + 1,
        LABELS - 1,
        LABELS - 2,
        LABELS.astype(float),
        (LABELS + 9).astype(str),
        np.array(CLASSES)[LABELS],
        np.char.encode(np.array(CLASSES)[LABELS], "utf-8"),
        np.eye(3)[LABELS],
    ],
)
def test_label_forms_give_the_same_labels(y):
    assert_holds(load(npz(y=y)), COLOUR)


@pytest.mark.parametrize(
    "arrays, cause",
    [
        ({"y_test": None}, "no y_test"),
        ({"y_test": LABELS[:2]}, "x_test has 3 images and y_test 2 labels"),
        ({"y_train": LABELS[:15] + 1}, "class '0' of x_test"),
        ({"y": LABELS.astype(object)}, "Python objects"),
        ({"y": LABELS / 2}, "not whole numbers"),
        ({"y": LABELS * 0}, "only one class"),
        ({"x": COLOUR.reshape(18, -1)}, r"\(15, 360\)"),
        ({"x": COLOUR / 60 - 2}, "lose their contrast when read as 0..255"),
        ({"x": COLOUR * np.nan}, "nan"),
        ({"x": np.zeros((18, 200, 200), np.uint8)}, "too large.*down with --image-size 32"),
        ({"x": np.zeros((18, 7, 7), np.uint8)}, "too small.*--image-size"),
        ({"x_test": COLOUR[15:] / 255}, "x_test.*lose their contrast.*scale all splits"),
        ({"x": (COLOUR > 99) * 255, "x_test": (COLOUR[15:] > 99) * 1.0}, "x_test.*are blank"),
        ({"x": COLOUR[..., [0, 1, 2, 0]]}, "fourth channel may be a band or transparency"),
        ({"x_train": None, "y_train": None}, "it has x_test, y_test.*np.savez"),
    ],
)
def test_a_fault_in_an_npz_is_named(arrays, cause):
    with pytest.raises(ValueError, match=cause):
        load(npz(**arrays))


@pytest.mark.parametrize("make, remedy", [(folder, "--image-size"), (npz, "fewer or smaller")])
def test_a_set_too_large_for_memory_is_refused_before_it_is_read(monkeypatch, make, remedy):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10_000))
    monkeypatch.delattr(pixels, "read_files")
    with pytest.raises(ValueError, match=f"GB.*{remedy}"):
        load(make())


def test_a_run_follows_moved_data_and_refuses_changed_data():
    flags = "--train-size=15", "--test-size=3", "--no-flip"
    run(f"--dataset={npz()}", *flags)
    Path("set.npz").rename("moved.npz")
    run("--dataset=moved.npz", *flags)
    assert "other images" in refusal(f"--dataset={npz(255 - COLOUR)}", *flags)


def put(*folders, count=5):
    for place in folders:
        Path("set", place).mkdir(parents=True)
        for number in range(count):
            Image.fromarray(COLOUR[number]).save(f"set/{place}/{number}.png")


@pytest.mark.parametrize(
    "folders, trained_on, scored_on",
    [
        ("trainset/a trainset/b testset/a testset/b", "set/trainset", "set/testset"),
        ("data/train/a data/train/b data/test/a data/test/b", "set/data/train", "set/data/test"),
        ("train/train/a train/train/b test/test/a pred", "set/train/train", "set/test/test"),
        ("train/a train/b valid/a valid/b test", "set/train", "set/valid"),
        ("train/a/images train/b/images val/a/images val/b/x test/images", "set/train", "set/val"),
        ("train/a train/b val/a val/b test/a test/b", "set/train", "set/test"),
        ("train/a train/b val/a val/b latest/a latest/b", "set/train", "set/val"),
        ("myTrain/a myTrain/b TEST2/a TEST2/b interval/a", "set/myTrain", "set/TEST2"),
        ("train/a train/b test", "the rest of set/train", "a fifth of set/train"),
        ("zip/zip/a zip/zip/b", "the rest of set/zip/zip", "a fifth of set/zip/zip"),
    ],
)
def test_splits_and_wrappers_never_become_classes(capsys, folders, trained_on, scored_on):
    put(*folders.split())
    load("set")
    classes, training, test, *_ = capsys.readouterr().out.splitlines()
    assert classes == "set: 2 classes (a, b)"
    assert training.endswith(f"from {trained_on}") and test.endswith(f"from {scored_on}")


@pytest.mark.parametrize(
    "folders, cause",
    [
        ("train test1", "splits with no class folders"),
        ("train_images test_images samples", "splits with no class folders"),
        ("full/x/train/a full/x/test/a small/train/a small/test/a", "set/full/x is not a.*pass it"),
        ("daisy rose flowers/daisy flowers/rose", "set/flowers is not a class"),
        ("a/train a/test b/train b/test", "set/a is not a class"),
        ("a a/more b", "set/a is not a class"),
        ("photos", "no class folders"),
    ],
)
def test_another_layout_is_refused_with_a_sketch_of_the_right_one(folders, cause):
    put(*folders.split())
    with pytest.raises(ValueError, match=f"(?s){cause}.*FOLDER/train/CLASS"):
        load("set")


def test_links_are_followed_and_a_loop_is_refused():
    put("cat", "dog")
    Path("set/dog").rename("elsewhere")
    Path("set/dog").symlink_to("../elsewhere")
    assert load("set").summary.train_images == 8
    Path("set/cat/up").symlink_to("..")
    with pytest.raises(ValueError, match="set/cat/up links to a folder that holds it"):
        load("set")


def deep_folder(bits):
    def save(image, path):
        values = np.asarray(image) * ((2**bits - 1) / 255)
        png(Image.fromarray(values.round().astype(np.uint16)), path)

    return folder(GREY, save)


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_images_of_more_than_8_bits_keep_their_levels(bits):
    assert_holds(load(deep_folder(bits)), GREY)
    assert_holds(load(npz((GREY * ((2**bits - 1) / 255)).round().astype(np.uint16))), GREY)


def test_a_dim_file_stays_dimmer_than_a_bright_one_also_for_a_loaded_run():
    def save(image, path):
        value = 255 if path.parent.name == "tea" else 4095
        Image.fromarray(np.full((8, 8), value, np.float32)).save(f"{path}.tif")

    data = load(folder(GREY, save))
    assert data.test_images[:, 0, 0, 0].tolist() == [255, 16, 16]
    run("--dataset=set", "--train-size=15", "--test-size=3", "--epochs=1")
    read = load_run("run")[1]
    assert torch.equal(read("set/test/tea/photo 16.tif"), next(data.test_batches())[0][1:2])
    Image.fromarray(np.full((8, 8), 60_000, np.uint16)).save("bright.png")
    with pytest.raises(ValueError, match="bright.png.*the run's 0..4095"):
        read("bright.png")


def test_one_stray_pixel_does_not_change_the_scale():
    x, expected = GREY / 255, GREY.copy()
    x[0, 0, 0], expected[0, 0, 0] = -0.03, 0
    assert_holds(load(npz(x)), expected)


def test_a_run_that_recorded_no_scale_resumes_and_reads_on_the_16_bit_one(monkeypatch):
    flags = f"--dataset={deep_folder(12)}", "--train-size=15", "--test-size=3"
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(pixels, "choose_scale", lambda arrays: (0, 65535))
        patch.setattr(pixels, "loses_contrast", lambda before, after: False)
        on_call(patch, train, "train_epoch", 2, interrupt)
        run(*flags)
    config = json.loads(Path("run/config.json").read_text())
    del config["data"]["scale"]
    stored = torch.load("run/checkpoint.pt")
    torch.save({key: stored[key] for key in ("model", "momentum", "log")}, "run/checkpoint.pt")
    Path("run/config.json").write_text(json.dumps(config))
    run(*flags)
    image = load_run("run")[1]("set/test/tea/photo 16.png")
    assert round(image.max().item() * config["data"]["std"][0] + config["data"]["mean"][0]) == 16


def test_medmnists_names_are_read_and_its_validation_split_is_used_when_asked():
    splits = {"train": slice(15), "val": slice(15, 17), "test": slice(15, 18)}
    arrays = {f"{name}_images": GREY[part] for name, part in splits.items()}
    arrays |= {f"{name}_labels": LABELS[part, None] for name, part in splits.items()}
    np.savez("set.npz", **arrays)
    assert_holds(load("set.npz"), GREY)
    assert_holds(load("set.npz", validate=True), GREY[:17], LABELS[:17])


def test_validation_uses_val_and_opens_no_test_image():
    root = folder(test="val")
    put("test/tea", "test/water")
    Path("set/test/tea/0.png").write_text("damaged")
    assert_holds(load(root, validate=True), COLOUR)


def test_without_val_it_is_a_fixed_tenth_of_the_training_images():
    def images(*tensors):
        return sorted(image.numpy().tobytes() for image in torch.cat(tensors))

    whole, data = load("digits"), load("digits", validate=True)
    assert data.test_labels.bincount().tolist() == [8] * 10
    assert images(data.train_images, data.test_images) == images(whole.train_images)
    other = load("digits", validate=True, seed=5, train_size=50)
    assert torch.equal(other.test_images, data.test_images)


def test_with_class_folders_alone_validation_spares_the_test_fifth():
    root = folder() / "train"
    tested, data = load(root), load(root, validate=True)
    used = torch.cat([data.train_images, data.test_images])
    assert len(used) == 12 and len(torch.cat([used, tested.test_images]).unique(dim=0)) == 15


def test_a_validation_run_is_called_that(capsys):
    train.main([*TINY, "--device=cpu", "--epochs=1", "--validate"])
    (place,) = Path("runs").iterdir()
    out = capsys.readouterr().out
    assert place.name.endswith("-validation-seed0") and "validation error" in out
    assert " test " not in out and storage.read_config(place).settings["validate"]


def test_a_score_on_val_is_called_validation_also_without_the_flag(capsys):
    run(f"--dataset={folder(test='val')}", "--train-size=15", "--test-size=3")
    out = capsys.readouterr().out
    report.write(Path("run"))
    for text in (
        out,
        Path("run/report.md").read_text("utf-8").split("## The paper")[0].split("##")[1],
    ):
        assert "validation error" in text and "test" not in text


def test_arrays_named_validation_are_used():
    data = load(npz(x_validation=COLOUR[:2], y_validation=LABELS[:2]), validate=True)
    assert np.array_equal(data.test_images, COLOUR[:2])


def with_a_stuck_pixel(bits, files):
    def save(image, path):
        values = np.asarray(image).astype(np.uint16) << (bits - 8)
        if int(path.name[-2:]) < files:
            values[0, 0] = 65535
        png(Image.fromarray(values), path)

    return save


def white_on_clear(image, path):
    png(Image.merge("LA", [Image.new("L", image.size, 255), image]), path)


def white_on_clear_in_one_class(image, path):
    (white_on_clear if path.parent.name == "water" else png)(image, path)


def ten_bit_colour(image, path):
    """Pillow cannot write this."""
    values = np.asarray(image.convert("RGB")).astype(np.uint16) * 4
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", *image.size, 16, 2, 0, 0, 0)]
    chunks += [b"IDAT" + zlib.compress(rows), b"IEND"]
    parts = [struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks]
    Path(f"{path}.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))


@pytest.mark.parametrize(
    "save, cause",
    [
        (with_a_stuck_pixel(10, files=1), "read as 0..65535: clip stray pixels"),
        (with_a_stuck_pixel(12, files=18), "read as 0..65535: clip stray pixels"),
        (white_on_clear, "put on white"),
        (white_on_clear_in_one_class, "put on white"),
        (ten_bit_colour, "cut from 16-bit colour"),
    ],
)
def test_a_conversion_that_costs_the_images_their_contrast_is_refused(save, cause):
    with pytest.raises(ValueError, match=f"most images of set/train/.*contrast when {cause}"):
        load(folder(GREY, save))


def test_standardised_values_are_refused_even_with_an_outlier():
    x = np.random.default_rng(0).normal(size=GREY.shape)
    x[::9, 0, 0] = 70
    with pytest.raises(ValueError, match="lose their contrast when read as 0..255"):
        load(npz(x))


@pytest.mark.parametrize(
    "make, clean",
    [
        (lambda: folder(GREY // 64), GREY // 64),
        (lambda: npz(GREY // 128), GREY // 128),
        (lambda: npz(GREY // 16 / 1.0), GREY // 16),
        (lambda: npz(GREY > 250), (GREY > 250) * 255),
    ],
)
def test_images_that_never_had_more_levels_are_not_refused(make, clean):
    assert_holds(load(make()), clean)


def test_odd_exif_is_loaded_or_refused_by_the_files_name():
    path = folder() / "train/tea/odd.jpg"
    entries = struct.pack("<HHI4sHHI4s", 274, 3, 1, b"\6", 282, 2, 3, b"72")  # a number as text
    Image.fromarray(COLOUR[0]).save(path, exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + entries + bytes(4))
    try:
        assert load("set").summary.train_images == 16
    except ValueError as error:
        assert "cannot read the image set/train/tea/odd.jpg" in str(error)


def test_a_word_that_only_contains_val_makes_no_split():
    put("bus", "train", "festival")
    assert load("set").summary.classes == ["bus", "festival", "train"]


@pytest.mark.parametrize("command", ["report", "figures"])
def test_what_we_write_is_never_read_as_a_class(monkeypatch, command):
    put("cat", "dog")
    monkeypatch.chdir("set")
    train.main(["--dataset=.", "--model=densenet-bc-10", "--epochs=1", "--device=cpu"])
    reproduce([command])
    assert load(".").summary.classes == ["cat", "dog"]


def test_the_start_names_passed_over_files_copies_of_training_images_and_flips(capsys):
    put("train/a", "train/b", "train/c", "test/a")
    for file in Path("set/train/c").iterdir():
        file.rename(file.with_suffix(".tga"))
    Image.fromarray(COLOUR[9]).save("set/test/a/new.png")
    load("set")
    out = capsys.readouterr().out
    assert "5 files were passed over" in out and "5 in set/train/c" in out
    assert "5 of 6 test images are also training images" in out and "flipped at random" in out
    load("set", no_flip=True)
    assert "never flipped" in capsys.readouterr().out


def test_a_broken_link_is_an_error():
    put("cat", "dog")
    Path("set/bird").symlink_to("../unmounted")
    with pytest.raises(ValueError, match="set/bird is a broken link"):
        load("set")


def test_a_folder_named_like_a_built_in_set_is_pointed_out(capsys):
    put("cat", "dog")
    Path("set").rename("digits")
    assert load("digits").summary.train_images == 797
    assert "pass --dataset ./digits" in capsys.readouterr().out
    assert load("./digits").summary.classes == ["cat", "dog"]
