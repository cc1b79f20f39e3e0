"""Results that take long to measure and seldom change, and so are committed: tuned rates and the peers' quality."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).parent / "records"


def read(name: str, key: str) -> dict[str, Any]:
    entries: dict[str, Any] = json.loads((_FOLDER / f"{name}.json").read_text()).get(key, {})
    return entries


def update(name: str, key: str, entries: dict[str, Any]) -> None:
    path = _FOLDER / f"{name}.json"
    record = json.loads(path.read_text()) | {"torch": version("torch"), key: read(name, key) | entries}
    path.write_text(json.dumps(record, indent=1) + "\n")
