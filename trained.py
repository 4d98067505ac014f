"""Use the network that a run has trained."""

from collections.abc import Callable, Iterable
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from harness import models, pixels, storage
from harness.datasets import normalise

type File = str | PathLike[str]
type Reader = Callable[[File | Iterable[File]], Tensor]


def load_run(folder: File) -> tuple[nn.Module, Reader, list[str]]:
    """The plain model in evaluation mode, a reader of image files for it, and its class names."""
    config = storage.read_config(Path(folder))
    weights = storage.read_checkpoint(Path(folder), config).model
    data = config.data
    name, growth_rate, scheme = (config.settings[k] for k in ("model", "growth_rate", "dropout"))
    model = models.build(name, growth_rate, scheme, len(data.classes), data.shape)
    model.load_state_dict(weights)

    def read(files: File | Iterable[File]) -> Tensor:
        """One file or many, as a batch that is prepared as the run's test images were."""
        paths = [files] if isinstance(files, str | PathLike) else list(files)
        if not paths:
            raise ValueError("the list of image files is empty")
        channels, height, width = data.shape
        batch, _ = pixels.read_files(paths, (width, height), data.scale, is_new=False)
        if channels == 1:
            batch = np.array([Image.fromarray(image).convert("L") for image in batch])[..., None]
        return normalise(torch.from_numpy(batch), torch.tensor(data.mean), torch.tensor(data.std))

    return model.eval(), read, data.classes
