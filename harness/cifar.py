"""Finds or downloads the official CIFAR files, with torchvision's addresses and MD5 sums."""

import hashlib
import os
import pickle
import tarfile
import zlib
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.request import urlopen

import numpy as np
from filelock import FileLock
from torchvision.datasets import CIFAR10, CIFAR100
from tqdm import tqdm

from harness.splits import Split, Splits

CIFARS = {"cifar10": CIFAR10, "cifar100": CIFAR100}
STALL_SECONDS = 30
HINT = "For CIFAR, pass --dataset cifar10 or cifar100, and its Python version as --data-dir"


def read(name: str, data_dir: Path) -> Splits:
    """`data_dir` is the archive, which is read in place, the unpacked folder, or their parent."""
    cifar = CIFARS[name]
    files = _find_or_download(cifar, data_dir)
    classes = files[cifar.meta["filename"]][cifar.meta["key"]]
    label_key = "labels" if name == "cifar10" else "fine_labels"

    def split(file_list: list[list[str]], origin: str) -> Split:
        batches = [files[file] for file, _md5 in file_list]
        planes = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32)
        labels = np.concatenate([batch[label_key] for batch in batches])
        return Split(planes.transpose(0, 2, 3, 1), np.array(classes)[labels], origin)

    train = split(cifar.train_list, "the official training set")
    test = split(cifar.test_list, "the official test set")
    return Splits(train, test, classes=classes)


def _find_or_download(cifar: Any, data_dir: Path) -> dict[str, Any]:
    root = data_dir.parent if data_dir.name == cifar.base_folder else data_dir
    archive = root / cifar.filename
    for place in data_dir, root / cifar.base_folder, archive, archive.with_suffix(""):
        if files := _unpickle(cifar, place):
            return files
    if data_dir.is_file() or data_dir.name in ("cifar-10-batches-bin", "cifar-100-binary"):
        cause = "is damaged, or is not CIFAR's Python version (the binary one is not read)"
        raise ValueError(f"{data_dir} {cause}: pass a copy of {cifar.url} as --data-dir")
    return _download(cifar, archive)


def _unpickle(cifar: Any, place: Path) -> dict[str, Any] | None:
    """The files of a folder or archive, or None unless each of them has its official MD5."""
    md5s = dict(cifar.train_list + cifar.test_list)
    md5s[cifar.meta["filename"]] = cifar.meta["md5"]
    found = {}
    with suppress(OSError, EOFError, tarfile.TarError, zlib.error):
        if place.is_dir():
            found = {file: (place / file).read_bytes() for file in md5s}
        else:
            with tarfile.open(place) as tar:
                for member in tar:
                    file = Path(member.name).name
                    if file in md5s and member.isfile():
                        found[file] = tar.extractfile(member).read()  # type: ignore[union-attr]
    sums = {file: hashlib.md5(found[file], usedforsecurity=False).hexdigest() for file in found}
    if sums != md5s:
        return None
    return {file: pickle.loads(found[file], encoding="latin1") for file in found}


def _download(cifar: Any, archive: Path) -> dict[str, Any]:
    mirror = os.environ.get("CIFAR_MIRROR")
    url = f"{mirror.rstrip('/')}/{cifar.filename}" if mirror else cifar.url
    try:
        archive.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{archive}.lock"), TemporaryDirectory(dir=archive.parent) as scratch:
            if files := _unpickle(cifar, archive):  # a parallel run was first
                return files
            print(f"no intact {cifar.base_folder} in {archive.parent}: getting {url}", flush=True)
            part = Path(scratch, archive.name)
            with urlopen(url, timeout=STALL_SECONDS) as reply, part.open("wb") as file:
                chunks = iter(lambda: reply.read(1_000_000), b"")
                file.writelines(tqdm(chunks, "MB, of about 170", unit=" MB", disable=None))
            files = _unpickle(cifar, part)
            if not files:
                raise ValueError("the reply was cut short, or is another file")
            part.replace(archive)
            return files
    except Exception as error:  # a network can raise nearly anything
        raise ValueError(
            f"{cifar.base_folder} is missing or damaged, and the download failed: {error}. "
            f"Save {cifar.url} as {archive}, point --data-dir at a copy of this Python version "
            "(the binary one is not read), or set CIFAR_MIRROR"
        ) from error
