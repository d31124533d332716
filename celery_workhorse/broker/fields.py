"""What the fields of a call may hold. A producer refuses any other call, and a worker makes it a dead letter.

Celery checks few of them, and uses the others where an error ends the worker or keeps a task from ending.
"""

import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from celery.utils.time import maybe_iso8601

from celery_workhorse.contracts.signatures import CONTAINERS, EMBEDDED, LINKS

# As in workhorse.enqueue. Names and ids are keys of indexes, whose entries hold 2,700 bytes.
_NAME_BYTES = 1000


class _Rule(NamedTuple):
    allows: Callable[[Any], bool]
    wanted: str


def _is_name(value: Any) -> bool:
    if not isinstance(value, str) or "\0" in value:
        return False
    try:
        return len(value.encode()) <= _NAME_BYTES
    except UnicodeEncodeError:
        return False


def _is_id(value: Any) -> bool:
    if isinstance(value, int):
        return value.bit_length() <= _NAME_BYTES
    return _is_name(str(value) if isinstance(value, uuid.UUID | bytes) else value)


def _is_seconds(value: Any) -> bool:
    return isinstance(value, int | float) and (0 <= value <= sys.float_info.max or value == float("inf"))


def _is_pair_of_limits(value: Any) -> bool:
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    return is_pair and all(limit is None or _is_seconds(limit) for limit in value)


def _is_time(value: Any) -> bool:
    try:
        return isinstance(maybe_iso8601(value), datetime)
    except (AttributeError, TypeError, ValueError):
        return False


_NAME = _Rule(_is_name, f"text of at most {_NAME_BYTES:,} bytes, with no NUL")
_ID = _Rule(_is_id, f"a UUID, an integer, or {_NAME.wanted}")
_SECONDS = _Rule(_is_seconds, "a number of seconds")
_COUNT = _Rule(lambda value: isinstance(value, int) and 0 <= value < 10**9, "a whole number, from 0")
_TIME = _Rule(_is_time, "a time")
_SIGNATURES = _Rule(lambda value: isinstance(value, list | tuple), "a list of signatures")
_UNUSED = _Rule(lambda _: False, "renamed, since Celery's request has an attribute of that name")
_ROUTE = _Rule(lambda value: not isinstance(value, str) or _is_name(value), _NAME.wanted)

_SHARED = {
    "root_id": _ID,
    "parent_id": _ID,
    "retries": _COUNT,
    "group_index": _COUNT,
    "replaced_task_nesting": _COUNT,
    "stamped_headers": _Rule(
        lambda value: isinstance(value, list | tuple | set) and all(map(_is_name, value)), "a list of names"
    ),
}

# A message's headers, or its body in protocol 1.
_HEADERS = {
    **_SHARED,
    "task": _NAME,
    "id": _ID,
    "group": _ID,
    "eta": _TIME,
    "expires": _TIME,
    "shadow": _Rule(lambda value: isinstance(value, str), "text"),
    "timelimit": _Rule(_is_pair_of_limits, "a time_limit and a soft_time_limit, each a number of seconds"),
    "stamps": _Rule(lambda value: isinstance(value, dict), "a dict"),
    **dict.fromkeys(("get", "update", "as_execution_options", "_children", "_protected"), _UNUSED),
}

# The third part of a body, which Celery lays over the headers.
_EMBEDDED = {
    **_HEADERS,
    **dict.fromkeys(("chain", "callbacks", "errbacks"), _SIGNATURES),
    "chord": _Rule(lambda value: isinstance(value, dict), "a signature"),
}

# Celery inspects an errback with its arguments bound, in a time that grows with the square of their number.
_MOST_ARGS = 65_536

# A signature's arguments.
_ARGUMENTS = {
    "args": _Rule(
        lambda value: isinstance(value, list | tuple) and len(value) <= _MOST_ARGS,
        f"a list of at most {_MOST_ARGS:,} values",
    ),
    "kwargs": _Rule(
        lambda value: isinstance(value, Mapping) and len(value) <= _MOST_ARGS,
        f"a dict of at most {_MOST_ARGS:,} values",
    ),
}

# A signature's options.
_OPTIONS = {
    **_SHARED,
    "task_id": _ID,
    "group_id": _ID,
    "time_limit": _SECONDS,
    "soft_time_limit": _SECONDS,
    "queue": _ROUTE,
    "routing_key": _ROUTE,
    "chain": _SIGNATURES,
}

# A call must have these, and the third part of its body must not replace them.
_IDENTITY = ("task", "id")


def fault_in_headers(headers: Mapping[str, Any]) -> str | None:
    """A sentence without its full stop. It quotes no value, and has no colon."""
    for name in _IDENTITY:
        if headers.get(name) is None:
            return f"It has no {name}"
    return _fault(_HEADERS, headers, "Its header")


def fault_in_options(options: Mapping[str, Any]) -> str | None:
    return _fault(_OPTIONS, options, "Its option")


def fault_in_body(args: Any, kwargs: Any, embedded: Any) -> str | None:
    if not (isinstance(args, list | tuple) and isinstance(kwargs, Mapping)):
        return "Its args must be a list, and its kwargs a dict"
    if embedded is None:
        return None
    if not isinstance(embedded, Mapping) or any(name in embedded for name in _IDENTITY):
        return "The third part of its body must be a dict of signatures"
    if all(value is None for value in embedded.values()):
        return None
    return _fault(_EMBEDDED, embedded, "Its field") or fault_in_signatures(embedded)


def fault_in_signatures(holder: Mapping[str, Any]) -> str | None:
    """For the steps, callbacks and chord bodies that a message carries, at any depth."""
    for signature in signatures_in(holder):
        name, options = signature.get("task"), signature.get("options") or {}
        if not (_is_name(name) and isinstance(options, Mapping)):
            return f"Each signature in it must have a dict of options, and a name that is {_NAME.wanted}"
        if fault := _fault(_ARGUMENTS, signature, "In a signature that it carries, the field"):
            return fault
        if fault := _fault(_OPTIONS, options, "In a signature that it carries, the option"):
            return fault
    return None


def sound_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that break a rule, and without errbacks whose arguments do. It changes the signatures."""
    sound = {
        name: value
        for name, value in fields.items()
        if name not in _EMBEDDED or _EMBEDDED[name].allows(value)
    }
    _drop_unsound_errbacks(sound, "errbacks")
    for signature in signatures_in(sound):
        _drop_unsound_errbacks(signature.get("options"), "link_error")
    return sound


def _drop_unsound_errbacks(holder: Any, key: str) -> None:
    if isinstance(holder, dict) and isinstance(errbacks := holder.get(key), list | tuple):
        holder[key] = [one for one in errbacks if isinstance(one, dict) and not _fault(_ARGUMENTS, one, "")]


def signatures_in(holder: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """``holder`` is the third part of a body, or a request's fields. It may have any shape and depth."""
    waiting, seen = [holder.get(name) for name in EMBEDDED], set()
    while waiting:
        value = waiting.pop()
        # Pickle and YAML can hold a value inside itself.
        if not isinstance(value, list | tuple | dict) or id(value) in seen:
            continue
        seen.add(id(value))
        if not isinstance(value, dict):
            waiting += list(iter(value))
            continue
        yield value
        if isinstance(options := value.get("options"), dict):
            waiting += map(options.get, LINKS)
        if value.get("subtask_type") in CONTAINERS and isinstance(inner := value.get("kwargs"), dict):
            waiting += map(inner.get, ("tasks", "header", "body"))


def _fault(rules: Mapping[str, _Rule], fields: Mapping[str, Any], subject: str) -> str | None:
    for name, rule in rules.items():
        if (value := fields.get(name)) is not None and not rule.allows(value):
            return f"{subject} {name} must be {rule.wanted}"
    return None
