"""Records the results of the small collectives of a job's set-up, for a joiner that runs that set-up later.

A joiner needs the job's seed, its name and its log folder before it can join. Nothing is recorded during training.
"""

import base64
import json
from collections import Counter, defaultdict

import torch.distributed as dist

KEY = "set-up answers"
_LARGEST_MESSAGE = 1 << 14
_LARGEST_RECORD = 1 << 20


class SetupAnswers:
    """Keeps the results as lines of JSON in this worker's store, from which joiners fetch them."""

    def __init__(self, store: dist.Store) -> None:
        self.is_paused = False
        self._store, self._length = store, 0
        self._messages: dict[str, list[list[str | None]]] = {}
        self._recalled: Counter[str] = Counter()
        store.set(KEY, "")

    def record(self, label: str, bodies: list[bytes | None]) -> None:
        size = sum(len(body or b"") for body in bodies)
        if not self.is_paused and size <= _LARGEST_MESSAGE and self._length < _LARGEST_RECORD:
            texts = [None if body is None else base64.b64encode(body).decode() for body in bodies]
            line = json.dumps([label, texts]) + "\n"
            self._length += len(line)
            self._store.append(KEY, line)  # type: ignore[attr-defined]

    def load(self, text: str) -> None:
        """Load another worker's record, or a longer copy of it. Answers that were recalled already stay used."""
        self._messages, self._length = defaultdict(list), len(text)
        for label, texts in map(json.loads, text.splitlines()):
            self._messages[label].append(texts)
        self._store.set(KEY, text)

    def has_unused(self, label: str) -> bool:
        return self._recalled[label] < len(self._messages.get(label, ()))

    def recall(self, label: str) -> list[bytes | None] | None:
        if self.is_paused or not self.has_unused(label):
            return None
        self._recalled[label] += 1
        texts = self._messages[label][self._recalled[label] - 1]
        return [None if text is None else base64.b64decode(text) for text in texts]

    def forget_loaded(self) -> None:
        self._messages = {}
        self._recalled.clear()
