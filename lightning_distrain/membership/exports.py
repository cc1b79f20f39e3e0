"""Sets environment variables for a while."""

import os
from collections.abc import Mapping


class Exports:
    """Variables that have been set, and their values from before."""

    def __init__(self) -> None:
        self._earlier: dict[str, str | None] = {}

    def add(self, variables: Mapping[str, str]) -> None:
        for name in variables:
            self._earlier.setdefault(name, os.environ.get(name))
        os.environ.update(variables)

    def undo(self) -> None:
        while self._earlier:
            name, value = self._earlier.popitem()
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
