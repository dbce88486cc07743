"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research), from its IDX files."""

import functools
import gzip
import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor


@functools.cache
def load(train: bool) -> tuple[Tensor, Tensor]:
    """Flat float32 images, standardised by the mean and deviation of all pixels, and labels."""
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    if not folder.is_dir():
        raise FileNotFoundError(
            f"{folder} is missing; install Debian's dataset-fashion-mnist, or set FASHION_MNIST "
            "to a folder with the four gzipped IDX files"
        )

    def read(name: str, header: int) -> Tensor:
        path = folder / f"{'train' if train else 't10k'}-{name}-ubyte.gz"
        return torch.tensor(np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, -1, header))

    images = read("images-idx3", 16).view(-1, 784).float()
    return images.sub_(72.9).div_(90.0), read("labels-idx1", 8).long()
