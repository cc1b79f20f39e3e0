"""What a latecomer needs to run the user's script up to the present without the others: the small messages that the
script has been answered with, and where each pass over a training loader ended."""

import base64
import json
from collections import Counter, defaultdict
from typing import NamedTuple

import torch.distributed as dist

KEY = "journal"
_LARGEST_MESSAGE = 1 << 14
_LARGEST_JOURNAL = 16 << 20
_PIECE = 1 << 20


class PassEnd(NamedTuple):
    steps: int
    trailing_draws: int
    """The batches after its last optimizer step."""


class Journal:
    """Lines of JSON, in this worker's store for others to fetch.

    Checkpoints store it, filed by the messages' labels. So those of the public collectives are part of their format.
    """

    def __init__(self, store: dist.Store) -> None:
        self.steps = 0
        """The calls of ``optimizer.step`` in hand-written loops: the clock that entries are filed by."""
        self.loaders = 0
        self.is_paused = False
        self._store, self._length = store, 0
        self._messages: dict[tuple[int, str], list[list[str | None]]] = {}
        self._passes: dict[int, list[PassEnd]] = {}
        self._recalled: Counter[tuple[int, str]] = Counter()
        store.set(KEY, "")

    def text(self) -> str:
        return self._store.get(KEY).decode()

    def record(self, label: str, bodies: list[bytes | None]) -> None:
        size = sum(len(body or b"") for body in bodies)
        if not self.is_paused and size <= _LARGEST_MESSAGE and self._length < _LARGEST_JOURNAL:
            texts = [None if body is None else base64.b64encode(body).decode() for body in bodies]
            self._append(json.dumps([self.steps, label, texts]) + "\n")

    def record_pass(self, loader: int, trailing_draws: int) -> None:
        self._append(json.dumps([self.steps, loader, trailing_draws]) + "\n")

    def load(self, text: str) -> None:
        """Another worker's, or a longer copy of it. What has been recalled stays used."""
        self._messages, self._passes, self._length = defaultdict(list), defaultdict(list), 0
        for steps, subject, content in map(json.loads, text.splitlines()):
            if isinstance(subject, str):
                self._messages[steps, subject].append(content)
            else:
                self._passes[subject].append(PassEnd(steps, content))
        self._store.set(KEY, "")
        for start in range(0, len(text), _PIECE):
            self._append(text[start : start + _PIECE])

    def has_unused(self, label: str) -> bool:
        return self._recalled[self.steps, label] < len(self._messages.get((self.steps, label), ()))

    def recall(self, label: str) -> list[bytes | None] | None:
        key = self.steps, label
        if self.is_paused or not self.has_unused(label):
            return None
        self._recalled[key] += 1
        return [
            None if text is None else base64.b64decode(text) for text in self._messages[key][self._recalled[key] - 1]
        ]

    def end_of_pass(self, loader: int, first_step: int) -> PassEnd | None:
        return next((end for end in self._passes.get(loader, ()) if end.steps > first_step), None)

    def forget_loaded(self) -> None:
        self._messages, self._passes = {}, {}
        self._recalled.clear()

    def _append(self, text: str) -> None:
        self._length += len(text)
        self._store.append(KEY, text)  # type: ignore[attr-defined]
