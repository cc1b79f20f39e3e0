"""Runs ``distrain-train``, and makes files for it."""

import gzip
import logging
import struct
import sys
from pathlib import Path

import toy

from lightning_distrain.app import train

COMMAND = Path(sys.executable).parent / "distrain-train"
TEXT = "def grüße():\n    return 1\n" * 40
OWN_MODULE = """
import lightning as L, toy
from torch.utils.data import DataLoader

class Data(L.LightningDataModule):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def train_dataloader(self):
        return DataLoader(toy.data(self.size), 2)
"""


def in_process(*arguments):
    """The exit status and the output of ``distrain-train``, without the seconds that a fresh interpreter takes."""
    sys.argv = ["distrain-train", *map(str, arguments)]
    with open(f"output{toy.rank()}", "w") as sys.stdout:
        sys.stderr, status = sys.stdout, 0
        try:
            train.main()
        except SystemExit as stop:
            status = stop.code
        logging.shutdown()
    sys.stdout = sys.stderr = sys.__stderr__
    return status, Path(f"output{toy.rank()}").read_text()


def write_idx(folder, rename=lambda name: name + ".gz", pack=gzip.compress):
    """Each image is as bright as its label."""
    labels = bytes(range(10)) * 13
    images = b"".join(bytes([25 * label]) * 784 for label in labels)
    for split in ("train", "t10k"):
        (folder / rename(f"{split}-images-idx3-ubyte")).write_bytes(
            pack(struct.pack(">4I", 0x803, 130, 28, 28) + images)
        )
        (folder / rename(f"{split}-labels-idx1-ubyte")).write_bytes(pack(struct.pack(">2I", 0x801, 130) + labels))
