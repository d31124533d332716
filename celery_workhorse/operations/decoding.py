"""Stored results and values, read without running anyone's code."""

import contextlib
from typing import Any, TypeGuard

from celery.backends import base

from celery_workhorse.contracts.json_values import MAX_DEPTH, NotJSON, key_text, simplify
from celery_workhorse.message import UndecodableError, decode

# What walking a signature raises when it does not have the shape of one.
MALFORMED = (AttributeError, LookupError, RecursionError, TypeError)


def is_id(value: object) -> TypeGuard[str]:
    """Whether a value from a message can be looked up as a task's or a group's id."""
    return isinstance(value, str) and bool(value) and value.isprintable()


def result_of(content_type: str, meta: bytes) -> dict[str, Any]:
    # Celery compresses results from 5.7 on.
    with contextlib.suppress(Exception):
        meta = base.decompress_payload(meta)
    decoded = decode(meta, content_type, None, None, None)
    if not isinstance(decoded, dict):
        raise UndecodableError("It is not a result.")
    return decoded


def showable(value: Any, depth: int = 0) -> Any:
    """JSON's own types only, and no deeper than a page can render."""
    if depth > MAX_DEPTH:
        return "(nested too deeply)"
    if value is None or type(value) in (str, int, float, bool):
        return value
    try:
        if isinstance(value, dict):
            return {key_text(key): showable(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [showable(item, depth + 1) for item in value]
        return showable(simplify(value), depth + 1)
    except NotJSON:
        return f"({type(value).__name__})"
