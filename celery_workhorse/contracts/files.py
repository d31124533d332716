"""Reading the JSON files that users keep: schemas and lock files."""

import json
from pathlib import Path
from typing import Any


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The json module keeps the last of two keys, and would drop a rule or a version in silence."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"one of its objects has the key {key!r} twice")
        found[key] = value
    return found
