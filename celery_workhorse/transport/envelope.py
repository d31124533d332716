"""Between Kombu's messages and the rows that hold them."""

import contextlib
import json
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

from kombu.exceptions import EncodeError
from kombu.utils import json as kombu_json

from celery_workhorse.contracts.errors import MAX_BYTES, SizeLimitError
from celery_workhorse.store.publishing import SELECTION, Outgoing

_HIGHEST_PRIORITY = 255

# Kombu's own encoder, so that a header holds what it could on Redis: dates, UUIDs, decimals, bytes.
_encode = kombu_json.JSONEncoder(separators=(",", ":")).encode


def pack(message: Mapping[str, Any], exchange: str, routing_key: str) -> Outgoing:
    properties = message["properties"]
    if SELECTION in properties:
        properties = dict(properties)
        del properties[SELECTION]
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
    call = message["headers"] if "task" in message["headers"] else _protocol_1_call(message, body)
    task = _text(call.get("task"))
    if (size := len(body) + len(envelope)) > MAX_BYTES:
        raise SizeLimitError(task or routing_key, "payload", size, MAX_BYTES)
    return Outgoing(
        exchange,
        routing_key,
        max(0, min(_HIGHEST_PRIORITY, int(properties.get("priority") or 0))),
        _due_at(call) if call.get("eta") else None,
        task,
        _text(call.get("id")),
        _text(call.get("contract_version")),
        envelope,
        body,
    )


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


def _protocol_1_call(message: Mapping[str, Any], body: bytes) -> Mapping[str, Any]:
    """Celery's first message protocol keeps the task's name, id and ETA in the body."""
    if message["content_type"] == "application/json" and "reply_to" in message["properties"]:
        try:
            call = json.loads(body)
        except ValueError:
            return {}
        if isinstance(call, dict) and "task" in call and "id" in call:
            return call
    return {}


def _due_at(call: Mapping[str, Any]) -> datetime | None:
    """A task that expires before its ETA is due then, so that a worker ends its result."""
    try:
        moments = [_moment(call[name]) for name in ("eta", "expires") if call.get(name)]
    except (TypeError, ValueError):
        # The worker reports it as an invalid task.
        return None
    return min(moments)


def _moment(value: datetime | str) -> datetime:
    moment = datetime.fromisoformat(value.replace("Z", "+00:00")) if isinstance(value, str) else value
    if not isinstance(moment, datetime):
        raise TypeError(type(value))
    return moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)


def _text(value: object) -> str | None:
    return None if value is None else str(value)
