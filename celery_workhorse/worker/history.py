"""The arguments that a history row keeps: redacted, and cut to size so that they can be redacted again."""

import contextlib
import functools
import itertools
import json
from typing import Any

from celery_workhorse.contracts.binding import BindingError, bind
from celery_workhorse.contracts.errors import ContractValidationError
from celery_workhorse.contracts.headers import VERSION, ContractHeaders
from celery_workhorse.contracts.json_values import NotJSON, key_text, simplify
from celery_workhorse.contracts.redaction.calls import (
    WRAPPER_TASKS,
    RedactedCall,
    redact_call,
    stored_resolver,
)
from celery_workhorse.db import contracts, history, housekeeping
from celery_workhorse.db.database import Database
from celery_workhorse.message import UndecodableError, decode, plain_type
from celery_workhorse.task import reprs
from celery_workhorse.task.registry import DECLARED, ContractRegistry

MAX_BYTES = 1024

_CUT = "…"

# The longest text and the most items of each try. The last one fits whatever the arguments are.
_CUTS = ((MAX_BYTES, 100), (200, 30), (50, 15), (20, 5), (8, 2), (0, 0))
_DEPTH = 6

_to_json = json.JSONEncoder(separators=(",", ":")).encode


def arguments_of(request: Any, mode: str) -> bytes | None:
    """For a worker's ``Request``, by the value of ``workhorse_history``."""
    name, fields, message = request.type, request.request_dict, request.message
    has_contract = VERSION in fields or getattr(request.task, DECLARED, None) is not None
    if not (mode == "full" or (mode == "declared" and has_contract)) or name in WRAPPER_TASKS:
        return None
    if reprs.are_own_in_worker(request) or not _is_plain_data(message):
        return None
    resolve = ContractRegistry.of(request.app).resolve
    shown = redact_call(name, fields, fields["args"], fields["kwargs"], resolve)
    if not has_contract:
        # A reader cannot tell that an argument is harmless unless it has its name.
        with contextlib.suppress(BindingError, ContractValidationError):
            names = resolve(ContractHeaders.read(name, fields)).positional_names
            shown = RedactedCall((), bind(names, *shown))
    if len(message.body) <= MAX_BYTES and message.content_type.startswith("application/json"):
        # Nothing needs to be cut, unless it was compressed or holds a value such as a date.
        try:
            if len(text := _to_json(shown)) <= MAX_BYTES:
                return text.encode()
        except (RecursionError, TypeError, ValueError):
            pass
    return _encode(*shown)


def _is_plain_data(message: Any) -> bool:
    """Whether the commands could decode it. An app's own serializer may be there to encrypt."""
    content_type = plain_type(message.content_type)
    if content_type == "application/json" and message.body[:1] in (b"[", "["):
        return True
    try:
        decode(message.body, content_type, None, None, None)
    except UndecodableError:
        return False
    return True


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
