"""The arguments that a history row keeps: redacted, and cut to size so that they can be redacted again."""

import functools
import itertools
import json
from collections.abc import Mapping
from typing import Any

from celery_workhorse.broker.message import Message
from celery_workhorse.contracts.headers import LABEL, VERSION
from celery_workhorse.contracts.json_values import NotJSON, key_text, simplify
from celery_workhorse.contracts.redaction.calls import (
    WRAPPER_TASKS,
    headers_as_sent,
    redact_call,
    stored_resolver,
)
from celery_workhorse.db import contracts, history, housekeeping
from celery_workhorse.db.database import Database
from celery_workhorse.message import bare_json_call, decode
from celery_workhorse.task.registry import ContractRegistry

MAX_BYTES = 1024

_CUT = "…"

# The longest text and the most items of each try. The last one fits whatever the arguments are.
_CUTS = ((MAX_BYTES, 100), (200, 30), (50, 15), (20, 5), (8, 2), (0, 0))
_DEPTH = 6

_to_json = json.JSONEncoder(separators=(",", ":")).encode


def arguments_of(app: Any, message: Message, fields: Mapping[str, Any]) -> bytes | None:
    """``fields`` are those of the task's request, with its complete contract headers."""
    name = fields["task"]
    if name in WRAPPER_TASKS or _has_own_reprs(message):
        return None
    if LABEL not in fields and (whole := bare_json_call(message.content_type, message.body, MAX_BYTES)):
        return whole
    resolve = headers_as_sent if LABEL in fields else ContractRegistry.of(app).resolve
    shown = redact_call(name, fields, fields["args"], fields["kwargs"], resolve)
    if len(message.body) <= MAX_BYTES and message.content_type.startswith("application/json"):
        # Nothing needs to be cut, unless it was compressed or holds a value such as a date.
        try:
            if len(text := _to_json(shown)) <= MAX_BYTES:
                return text.encode()
        except (RecursionError, TypeError, ValueError):
            pass
    return _encode(*shown)


def _has_own_reprs(message: Message) -> bool:
    """A caller passes argsrepr or kwargsrepr to keep the arguments out of sight."""
    properties, headers = message.properties, message.headers
    return any(
        properties.get(name) and properties[name] == headers.get(name) for name in ("argsrepr", "kwargsrepr")
    )


def _encode(args: Any, kwargs: Any) -> bytes | None:
    for characters, items in _CUTS:
        budget = [MAX_BYTES]
        text = _to_json([_cut(part, characters, items, _DEPTH, budget) for part in (args, kwargs)])
        if len(text) <= MAX_BYTES and budget[0] > 0:
            return text.encode()
    return None


def _cut(value: Any, characters: int, items: int, depth: int, budget: list[int]) -> Any:
    """``budget`` counts down the values that may still be visited, so a large payload costs no more."""
    budget[0] -= 1
    kind = type(value)
    if kind is str:
        return value if len(value) <= characters else value[:characters] + _CUT
    if value is None or kind is bool or kind is float or (kind is int and value.bit_length() < 256):
        return value
    if not depth or budget[0] <= 0 or kind is int or kind is bytes:
        return _CUT
    try:
        if kind is dict:
            pairs = itertools.islice(value.items(), items)
            kept = {key_text(key): _cut(item, characters, items, depth - 1, budget) for key, item in pairs}
            return kept if len(value) <= items else {**kept, _CUT: _CUT}
        if kind is list or kind is tuple:
            first = [_cut(item, characters, items, depth - 1, budget) for item in value[:items]]
            return first if len(value) <= items else [*first, _CUT]
        return _cut(simplify(value), characters, items, depth - 1, budget)
    except NotJSON:
        return _CUT


def redact_again(database: Database) -> bool:
    """Remove keys that have been marked sensitive since from one batch. Returns True if there is more."""
    with database.transaction() as connection:
        rows = history.next_to_redact(connection, 5 * housekeeping.BATCH)
        policies = functools.cache(functools.partial(contracts.read, connection))
        resolve = stored_resolver(policies, contracts.previous_names(connection) if rows else {})
        changes = []
        for row_id, task, version, stored in rows or ():
            args, kwargs = decode(stored, "application/json", None, None, None)
            after = redact_call(task, {VERSION: version}, args, kwargs, resolve)
            if (list(after.args), after.kwargs) != (args, kwargs):
                changes.append((row_id, _encode(*after) or b"[[],{}]"))
        history.rewrite_arguments(connection, changes)
    return rows is not None
