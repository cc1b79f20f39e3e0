"""The vision job: a small convolutional network on Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research)."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_distrain.app.reference import MAX_LOADER_WORKERS, ReferenceModule
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.parsing import fold, parse_count, parse_positive

DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"
_PIXEL_MEAN, _PIXEL_DEVIATION = 72.9, 90.0
_WHERE_TO_GET = (
    "Install Debian's dataset-fashion-mnist, or put the four files from "
    "https://github.com/zalandoresearch/fashion-mnist in a folder and set data.path."
)


class ConvNet(ReferenceModule):
    def __init__(self, hidden: int = 1024, lr: float = 0.05) -> None:
        super().__init__(num_classes=10)
        self.save_hyperparameters()
        hidden = parse_count("model.hidden", hidden)
        self.lr = parse_positive("model.lr", lr)
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(32 * 7 * 7, hidden), nn.ReLU(), nn.Linear(hidden, 10)),
        )

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.layers((images.unsqueeze(1).to(self.dtype) - _PIXEL_MEAN) / _PIXEL_DEVIATION)
        return logits

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.9)


class FashionMNISTData(LightningDataModule):
    """Fashion-MNIST from the four IDX files in ``path``, gzipped or not. The test images serve for validation."""

    def __init__(self, path: str = DEBIAN_FOLDER, batch_size: int = 64, num_workers: int = 0) -> None:
        super().__init__()
        self.num_workers = parse_count("data.num_workers", num_workers, minimum=0, maximum=MAX_LOADER_WORKERS)
        self.batch_size = parse_count("data.batch_size", batch_size)
        folder = Path(str(path)).expanduser()
        if not folder.is_dir():
            raise ConfigurationError(f"data.path={folder} is not a folder. {_WHERE_TO_GET}")
        self.training_set, self.validation_set = _read_split(folder, "train"), _read_split(folder, "t10k")

    def train_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        return DataLoader(self.training_set, self.batch_size, shuffle=True, num_workers=self.num_workers)

    def val_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        return DataLoader(self.validation_set, 500)


def _read_split(folder: Path, split: str) -> TensorDataset:
    images, labels = _read_idx(folder, f"{split}-images-idx3-ubyte"), _read_idx(folder, f"{split}-labels-idx1-ubyte")
    if labels.dim() != 1 or images.shape != (len(labels), 28, 28) or labels.max() > 9:
        raise ConfigurationError(f"The {split} files in {folder} are not 28x28 images with one label from 0 to 9 each.")
    return TensorDataset(images, labels.long())


def _read_idx(folder: Path, name: str) -> Tensor:
    # Archivers and browsers change the case, drop the .gz, or write `.idx3` for `-idx3`.
    matches = (
        file for file in sorted(folder.iterdir()) if fold(file.name).removesuffix(".gz").replace(".", "") == fold(name)
    )
    file = next((file for file in matches if file.is_file()), None)
    if file is None:
        raise ConfigurationError(f"data.path={folder} has no {name} or {name}.gz. {_WHERE_TO_GET}")
    try:
        data = file.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        shape = struct.unpack_from(f">{data[3]}I", data, 4)
        values = bytearray(data[4 + 4 * len(shape) :])
        if data[:3] != b"\0\0\x08" or len(values) != math.prod(shape):
            raise ValueError("its header does not match its length")
        return torch.frombuffer(values, dtype=torch.uint8).view(shape)
    except (OSError, EOFError, ValueError, IndexError, struct.error, zlib.error) as error:
        raise ConfigurationError(f"{file} is not a whole IDX file: {error}") from None
