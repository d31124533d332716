"""Reading stored bytes without running anyone's code: no pickle, and no decoder of a registered type."""

import contextlib
import json
from typing import Any

from celery.backends import base
from kombu.compression import decompress
from kombu.serialization import loads

from celery_workhorse.contracts.json_values import MAX_DEPTH, NotJSON, key_text, simplify

# Kombu reads YAML with safe_load.
_DATA_ONLY = {"application/x-msgpack": "binary", "application/x-yaml": "utf-8"}

# What walking a signature raises when it has not the shape of one.
MALFORMED = (AttributeError, LookupError, RecursionError, TypeError)


class Unreadable(Exception):
    """The text says why, and quotes nothing of the content."""


class Unsafe(Unreadable):
    """It may be sound, but only the app's own code can tell."""


def envelope_of(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        fields = json.loads(text)
        if isinstance(fields, dict) and isinstance(fields.get("headers"), dict):
            return fields
    raise Unreadable("Its envelope is damaged.")


def body_of(envelope: dict[str, Any], body: bytes) -> Any:
    return _decode(body, envelope.get("content_type"), envelope["headers"].get("compression"))


def result_of(content_type: str, meta: bytes) -> dict[str, Any]:
    # Celery compresses results from 5.7 on.
    with contextlib.suppress(Exception):
        meta = base.decompress_payload(meta)
    decoded = _decode(meta, content_type, None)
    if not isinstance(decoded, dict):
        raise Unreadable("It is not a result.")
    return decoded


def parts_of(body: Any) -> tuple[Any, Any, dict[str, Any]]:
    """The args, the kwargs and the embedded signatures, in either of Celery's protocols."""
    if isinstance(body, dict) and "task" in body:
        return body.get("args") or [], body.get("kwargs") or {}, body
    if isinstance(body, list | tuple) and len(body) == 3:
        return body[0], body[1], body[2] if isinstance(body[2], dict) else {}
    raise Unreadable("It is not a call of a task.")


def _decode(data: bytes, content_type: object, compression: object) -> Any:
    if content_type != "application/json" and str(content_type) not in _DATA_ONLY:
        raise Unsafe(f"It is {content_type}, which could run code if it were decoded here.")
    try:
        data = decompress(data, compression) if compression else data
        if content_type == "application/json":
            return json.loads(data, object_hook=_untagged)
        return loads(data, content_type, _DATA_ONLY[str(content_type)], accept=_DATA_ONLY)
    except Exception as error:
        # The decoder's own words can quote the content.
        cause = type(error).__name__
    raise Unreadable(f"It cannot be decoded as {content_type} ({cause}).")


def _untagged(value: dict[str, Any]) -> Any:
    """Kombu wraps the types that JSON lacks. Sensitive keys are written for the value inside."""
    if len(value) != 2 or "__type__" not in value or "__value__" not in value:
        return value
    inner = value["__value__"]
    return inner.get("hex") if value["__type__"] == "uuid" and isinstance(inner, dict) else inner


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
