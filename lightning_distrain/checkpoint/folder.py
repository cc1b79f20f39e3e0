"""A folder of checkpoints, on a local disk or at any URL that fsspec supports."""

import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_distrain.checkpoint import files
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.errors import ConfigurationError

KEPT_FILES = 2


class Folder:
    """Lists, reads and writes the files in a folder. A file's name is its path relative to the folder."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._filesystem, self._root = url_to_fs(url, use_listings_cache=False)
        self.local = (
            Path(url if "://" not in url else self._root) if isinstance(self._filesystem, LocalFileSystem) else None
        )

    def url_of(self, name: str) -> str:
        return f"{self.url}/{name}" if self.local is None else str(self.local / name)

    def name_of(self, url: object) -> str | None:
        """Return the name of the file at ``url``, or None if it is not below this folder."""
        filesystem, path = url_to_fs(str(url))
        is_below = type(filesystem) is type(self._filesystem) and path.startswith(f"{self._root}/")
        return path.removeprefix(f"{self._root}/") if is_below else None

    def checkpoints(self) -> dict[str, Any]:
        """Return each checkpoint's name, with the file system's details of it."""
        if self._filesystem.isfile(self._root):
            raise ConfigurationError(f"recovery.resume_folder={self.url} is not a folder.", on_all_workers=True)
        found = self._filesystem.find(self._root, detail=True).items()
        return {path.removeprefix(f"{self._root}/"): info for path, info in found if path.lower().endswith(".ckpt")}

    def peek(self, name: str, weights_only: bool | None = True) -> dict[str, Any]:
        """Load a checkpoint without reading its tensors."""
        if self.local is not None:
            return files.load(self.local / name, weights_only, mmap=True)
        file = self._filesystem.open(f"{self._root}/{name}", "rb", block_size=1 << 20)
        with file, torch.serialization.skip_data():
            return files.load(file, weights_only)

    def fetch(self, name: str, into: Path) -> Path:
        """Return the file's path on this host. A remote one is copied ``into`` that folder."""
        if self.local is not None:
            return self.local / name
        self._filesystem.get_file(f"{self._root}/{name}", str(path := into / Path(name).name))
        return path

    def write(self, name: str, checkpoint: dict[str, Any], comm: Communicator | None) -> None:
        if self.local is not None:
            files.replace_file(checkpoint, self.local / name, comm)
            return
        with tempfile.TemporaryDirectory(prefix="distrain-") as scratch:
            files.replace_file(checkpoint, path := Path(scratch) / name, comm)
            self._filesystem.makedirs(self._root, exist_ok=True)
            self._filesystem.put_file(str(path), f"{self._root}/{name}")

    def keep_latest(self, prefix: str) -> None:
        """Delete the files named ``<prefix><step>.ckpt``, except the ``KEPT_FILES`` with the highest steps."""
        names = (Path(each).name for each in self._filesystem.ls(self._root, detail=False))
        steps = {
            int(found[1]): each for each in names if (found := re.fullmatch(rf"{re.escape(prefix)}(\d+)\.ckpt", each))
        }
        for step in sorted(steps)[:-KEPT_FILES]:
            self._filesystem.rm_file(f"{self._root}/{steps[step]}")
