"""The text job: a byte-level Transformer, by default on the source of Python's standard library."""

import codecs
import sysconfig
import unicodedata
from pathlib import Path

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_distrain.app.reference import MAX_LOADER_WORKERS, ReferenceModule
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.parsing import parse_count, parse_positive

MAX_TEXT_BYTES = 1 << 30
_TEXT_SUFFIXES = (".txt", ".md", ".py")
_HELD_OUT_WINDOWS = 512


class ByteTransformer(ReferenceModule):
    def __init__(self, layers: int = 3, width: int = 192, heads: int = 4, context: int = 64, lr: float = 2e-3) -> None:
        super().__init__(num_classes=256)
        self.save_hyperparameters()
        width, heads = parse_count("model.width", width), parse_count("model.heads", heads)
        if width % heads:
            raise ConfigurationError(f"model.width={width} must be a multiple of model.heads={heads}.")
        self.lr = parse_positive("model.lr", lr)
        self.embedding = nn.Embedding(256, width)
        self.positions = nn.Embedding(parse_count("model.context", context), width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(parse_count("model.layers", layers))
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256)

    def forward(self, text: Tensor) -> Tensor:
        length = text.shape[1]
        hidden = self.embedding(text) + self.positions.weight[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, text.device, hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits: Tensor = self.head(self.norm(hidden))
        return logits

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


class TextData(LightningDataModule):
    """Windows of bytes from ``path``: a text file, or the .txt, .md and .py files directly in a folder."""

    def __init__(self, path: str | None = None, context: int = 64, batch_size: int = 8, num_workers: int = 0) -> None:
        super().__init__()
        self.context = parse_count("data.context", context)
        self.batch_size = parse_count("data.batch_size", batch_size)
        self.num_workers = parse_count("data.num_workers", num_workers, minimum=0, maximum=MAX_LOADER_WORKERS)
        source = Path(sysconfig.get_path("stdlib") if path is None else str(path)).expanduser()
        text = b"".join(map(_read_text, _text_files(source)))
        window = self.context + 1
        if len(text) < 2 * window:
            raise ConfigurationError(f"data.path={source} has {len(text)} bytes of text, and {2 * window} are needed.")
        windows = torch.frombuffer(bytearray(text[: len(text) // window * window]), dtype=torch.uint8).view(-1, window)
        held_out = torch.arange(len(windows)) % max(10, len(windows) // _HELD_OUT_WINDOWS) == 0
        self.training_set, self.validation_set = TensorDataset(windows[~held_out]), TensorDataset(windows[held_out])

    def train_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        return DataLoader(
            self.training_set,
            self.batch_size,
            shuffle=True,
            num_workers=self.num_workers,
            collate_fn=_inputs_and_targets,
        )

    def val_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        return DataLoader(self.validation_set, 64, collate_fn=_inputs_and_targets)


def _inputs_and_targets(samples: list[tuple[Tensor, ...]]) -> tuple[Tensor, Tensor]:
    windows = torch.stack([window for (window,) in samples]).long()
    return windows[:, :-1], windows[:, 1:]


def _text_files(source: Path) -> list[Path]:
    if not source.exists():
        raise ConfigurationError(f"data.path={source} does not exist.")
    files = [source] if source.is_file() else sorted(source.iterdir())
    files = [file for file in files if file == source or (file.suffix.lower() in _TEXT_SUFFIXES and file.is_file())]
    if not files:
        raise ConfigurationError(f"data.path={source} has no {', '.join(_TEXT_SUFFIXES)} files.")
    if (size := sum(file.stat().st_size for file in files)) > MAX_TEXT_BYTES:
        raise ConfigurationError(f"data.path={source} has {size} bytes of text, and the limit is {MAX_TEXT_BYTES}.")
    return files


def _read_text(file: Path) -> bytes:
    """Return the file's text as UTF-8, with Unix line ends and composed accents, however it was saved."""
    try:
        data = file.read_bytes()
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            data = data.decode("utf-16").encode()
    except (OSError, UnicodeError) as error:
        raise ConfigurationError(f"Cannot read {file}: {error}") from None
    text = unicodedata.normalize("NFC", data.decode("utf-8-sig", "surrogateescape"))
    return text.replace("\r\n", "\n").replace("\r", "\n").encode("utf-8", "surrogateescape")
