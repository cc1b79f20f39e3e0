"""Decides through shared storage which half of an evenly divided job goes on.

Each half claims a folder before it writes there, by creating a file that must not exist yet. If the folder is shared,
only one half succeeds, and the other stops. If it is not, both go on, and neither can overwrite the other's files.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from fsspec.core import url_to_fs

from lightning_distrain.membership.elastic import process_groups
from lightning_distrain.membership.elastic.view import Division, View


class Claims:
    def __init__(self, folders: Iterable[str], seconds: float) -> None:
        """``seconds`` is how long storage may take to answer at the moment of a division."""
        self.folders = list(folders)
        """The folders that the job is known to write to."""
        self.is_lost = False
        self._seconds = seconds
        self._won: set[tuple[str, str]] = set()

    def claim_known(self, view: View) -> None:
        """Claim the known folders. If storage does not answer in time, the claim is made before the next write."""
        if view.divisions:
            with suppress(RuntimeError):
                process_groups.abandonable(partial(self.claim, view, self.folders), self._seconds, lambda: False)

    def claim(self, view: View, folders: Iterable[str]) -> bool:
        for folder in folders:
            for division in view.divisions:
                if not self.is_lost and (folder, division.parent) not in self._won:
                    self.is_lost = not _create(folder, division)
                    self._won.add((folder, division.parent))
        return not self.is_lost


def _create(folder: str, division: Division) -> bool:
    filesystem, root = url_to_fs(folder)
    path, half = f"{root}/.claim-{division.parent}", b"second" if division.is_second else b"first"
    filesystem.makedirs(root, exist_ok=True)
    try:
        with filesystem.open(path, "xb") as file:
            file.write(half)
    except FileExistsError:
        return bool(filesystem.cat_file(path) == half)
    return True
