"""Small notes that workers leave with each other, outside any collective."""

from typing import Any


class Notes:
    """The interface for notes. It stores nothing, because a job with fixed membership needs none."""

    def post(self, key: str, value: object) -> None:
        """Leave plain data with the other workers, who keep it if this one is lost."""

    def keep(self, key: str, value: object) -> None:
        """Keep a note on this worker only."""

    def read(self, key: str) -> Any:
        """Return what was last posted or kept under ``key``, or None."""
        return None
