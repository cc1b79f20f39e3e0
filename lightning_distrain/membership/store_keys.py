"""Makes keys for the job's store that are the same on all workers, without communication."""

from collections import Counter


class StoreKeys:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.counts: Counter[str] = Counter()

    def new(self, kind: str) -> str:
        """Return a new key, which is the same on all workers that have asked for this kind as often."""
        self.counts[kind] += 1
        return f"{self.prefix}/{kind}/{self.counts[kind]}"
