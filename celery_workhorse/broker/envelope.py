"""Converts between Kombu's messages and the rows that hold them."""

import contextlib
import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from kombu.exceptions import EncodeError
from kombu.utils import json as kombu_json

from celery_workhorse.compression import expanded_size
from celery_workhorse.contracts import tags
from celery_workhorse.contracts.errors import MAX_BYTES, SizeLimitError
from celery_workhorse.db.claims import Claimed
from celery_workhorse.db.publishing import LIMIT_KEYS, SELECTION, TASK_FIELDS, Outgoing
from celery_workhorse.db.tags import array_literal
from celery_workhorse.db.unique_keys import UNIQUE
from celery_workhorse.message import TaskMessage, may_be_protocol_1

_HIGHEST_PRIORITY = 255

# JSON takes up to thirty times its size once it is read.
_HARMLESS_CHARACTERS = 1024 * 1024

# What a producer tells this transport. They are no part of the message.
_OWN_PROPERTIES = frozenset({LIMIT_KEYS, SELECTION, TASK_FIELDS, UNIQUE})

# Kombu's own encoder, so that a header holds what it could on Redis: dates, UUIDs, decimals, bytes.
_encode = kombu_json.JSONEncoder(separators=(",", ":")).encode


def pack(message: Mapping[str, Any], exchange: str, routing_key: str) -> Outgoing:
    properties = message["properties"]
    named = properties.get(TASK_FIELDS)
    limit_keys = None
    if not properties.keys().isdisjoint(_OWN_PROPERTIES):
        limit_keys = properties.get(LIMIT_KEYS)
        properties = {name: value for name, value in properties.items() if name not in _OWN_PROPERTIES}
    fields = {
        "content_type": message["content_type"],
        "content_encoding": message["content_encoding"],
        "headers": message["headers"],
        "properties": properties,
        "exchange": exchange,
        "routing_key": routing_key,
    }
    try:
        envelope = _encode(fields)
    except (TypeError, ValueError):
        envelope = _encode_without_strays(fields)
    body = message["body"]
    body = body.encode(message["content_encoding"] or "utf-8") if isinstance(body, str) else bytes(body)
    call = named or message["headers"]
    if "task" not in call and may_be_protocol_1(properties):
        call = TaskMessage.encoded(fields, body).fields
    task = _text(call.get("task"))
    if (size := _size(body, message["headers"].get("compression")) + len(envelope)) > MAX_BYTES:
        raise SizeLimitError(task or routing_key, "payload", size, MAX_BYTES)
    return Outgoing(
        exchange,
        routing_key,
        max(0, min(_HIGHEST_PRIORITY, int(properties.get("priority") or 0))),
        _due_at(TaskMessage.unsent(call, None)) if call.get("eta") else None,
        task,
        _text(call.get("id")),
        _text(call.get("contract_version")),
        envelope,
        body,
        limit_keys,
        array_literal(tags.sound(given)) if task and (given := message["headers"].get(tags.TAGS)) else None,
    )


def _size(body: bytes, compression: Any) -> int:
    """The limit is on what a worker must hold. A body that cannot be expanded is a worker's to report."""
    if compression:
        with contextlib.suppress(Exception):
            return max(len(body), expanded_size(body, compression, MAX_BYTES))
    return len(body)


def _encode_without_strays(fields: dict[str, Any]) -> str:
    """Any option that Celery does not know becomes a property. RabbitMQ drops those, whatever they hold."""
    properties = {}
    for name, value in fields["properties"].items():
        with contextlib.suppress(TypeError, ValueError):
            _encode(value)
            properties[name] = value
    try:
        return str(_encode({**fields, "properties": properties}))
    except (TypeError, ValueError) as error:
        raise EncodeError(f"A header of the message is not JSON: {error}") from None


def text_to_read(row: Claimed, max_deliveries: int) -> str:
    """Empty for an envelope so large that reading it may be what has killed each worker that claimed it."""
    return "" if row.losses >= max_deliveries and len(row.envelope) > _HARMLESS_CHARACTERS else row.envelope


def unpack(envelope: str) -> dict[str, Any]:
    """Raises ValueError for what ``pack`` cannot have written."""
    try:
        # Kombu's decoder calls into Python for every object; most envelopes do not need it.
        fields = kombu_json.loads(envelope) if '"__type__"' in envelope else json.loads(envelope)
        sound = all(isinstance(part, dict) for part in (fields["headers"], fields["properties"]))
    except Exception:
        sound = False
    if not sound:
        raise ValueError("The message's envelope is damaged.")
    return fields  # type: ignore[no-any-return]


def _due_at(call: TaskMessage) -> datetime | None:
    """A task that expires before its ETA is due then, so that a worker ends its result."""
    eta, expires = call.time("eta"), call.time("expires")
    return min(eta, expires) if eta and expires else eta


def _text(value: object) -> str | None:
    return None if value is None else str(value)
