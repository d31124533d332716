"""Reading the JSON files that users keep: schemas and lock files."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def read_json(path: Path) -> Any:
    return parse_json(path.read_bytes())


def parse_json(content: bytes) -> Any:
    return json.loads(content, object_pairs_hook=without_repeated_keys)


def without_repeated_keys(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers keep the last of two equal keys, which would silently drop a rule or a version."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"one of its objects has the key {key!r} twice")
        found[key] = value
    return found
