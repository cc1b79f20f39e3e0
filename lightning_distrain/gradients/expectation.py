"""Predicts which optimizers' gradients a backward pass will produce, in the same way on every worker."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable

_REMEMBERED = 8


class Expectation:
    """Learns from what all workers have agreed on: which groups each exchange had, after those of the one before."""

    def __init__(self) -> None:
        self._last: frozenset[Hashable] = frozenset()
        self._followers: dict[frozenset[Hashable], deque[frozenset[Hashable]]] = defaultdict(
            lambda: deque(maxlen=_REMEMBERED)
        )

    def expects(self, group: Hashable) -> bool:
        """Return whether the group has lately always come next. With no such history, expect the last ones again."""
        return all(group in groups for groups in self._followers.get(self._last) or [self._last])

    def record(self, groups: Iterable[Hashable]) -> None:
        earlier, self._last = self._last, frozenset(groups)
        self._followers[earlier].append(self._last)
