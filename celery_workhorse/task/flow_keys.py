"""The keys of a call: digests of the values that its task's ``unique`` and ``limits`` go by."""

import enum
import hashlib
import json
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from decimal import Decimal
from typing import Any

from kombu.utils.json import JSONEncoder

from celery_workhorse.contracts.binding import Payload, bind
from celery_workhorse.contracts.headers import ENCRYPTED, ORIGINAL, ContractHeaders
from celery_workhorse.contracts.pointers import Steps
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.encryption.keyring import Keyring
from celery_workhorse.message import TaskMessage
from celery_workhorse.task.decryption import decrypted
from celery_workhorse.task.flow_control import FLOW_CONTROL, FlowControl
from celery_workhorse.task.registry import ContractRegistry

# In hexadecimal digits. Two unique calls with one digest would lose a task, and two limited ones only wait.
_UNIQUE_LENGTH, _LIMIT_LENGTH = 32, 16

_to_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


class NoKeyError(ConfigurationError):
    """A value of which no key can be made."""


def call_in(task: str, message: TaskMessage, fields: Mapping[str, Any]) -> Call:
    args, kwargs, embedded = message.parts
    return Call(
        ContractHeaders.read(task, fields), args, kwargs, embedded.get(ORIGINAL), embedded.get(ENCRYPTED)
    )


def needs_migration(app: Any, call: Call) -> bool:
    contract = ContractRegistry.of(app).declared(call.contract_headers.task)
    return contract is not None and call.contract_headers.version != contract.last


def payload_of(app: Any, flow: FlowControl, call: Call, task_id: str) -> Payload:
    """What today's function would get, by name. So a key is the same in every version of a contract."""
    call = decrypted(app, call, task_id)
    if needs_migration(app, call) and (contract := ContractRegistry.of(app).declared(flow.task)):
        args, kwargs, _ = contract.accept(call)
        return bind(flow.function.parameters, args, kwargs)
    return bind(call.contract_headers.parameters or flow.function.parameters, call.args, call.kwargs)


def limit_keys(app: Any, flow: FlowControl, payload: Payload | None) -> list[list[str]]:
    """For each limit, its key under each encryption key. Calls without a payload share one."""
    keyring = Keyring.of(app)
    keys = []
    for limit, by in flow.limits:
        if by and payload is not None:
            digests = _digests(keyring, f"{limit.id}\0{_text_of(flow, by, payload)}")
            keys.append([limit.id + digest[:_LIMIT_LENGTH] for digest in digests])
        else:
            keys.append([limit.id])
    return keys


def limit_keys_of_tag(app: Any, name: str, value: str) -> list[str]:
    """The keys of the app's limits that go by this tag's argument alone. Its value may have been a number."""
    forms = [value, int(value)] if value.isascii() and value.removeprefix("-").isdecimal() else [value]
    flows = (getattr(task, FLOW_CONTROL, None) for task in ContractRegistry.of(app).tasks.values())
    limits = {
        one.limit.id for flow in flows if flow for one in flow.limits if [by[-1] for by in one.by] == [name]
    }
    return [
        limit + digest[:_LIMIT_LENGTH]
        for limit in limits
        for form in forms
        for digest in _digests(Keyring.of(app), f"{limit}\0{_to_json([form])}")
    ]


def joined(keys: Sequence[Sequence[str]]) -> str:
    return " ".join(sorted(key for some in keys for key in some))


def unique_keys(app: Any, flow: FlowControl, names: Sequence[str], payload: Payload) -> str:
    """One for each of the task's names and each encryption key, so that both sides of a deploy share one."""
    text, keyring = _text_of(flow, flow.unique_by, payload), Keyring.of(app)
    kind = type(flow.unique).__name__
    return " ".join(
        sorted(
            [key[:_UNIQUE_LENGTH] for name in names for key in _digests(keyring, f"{kind}\0\0{name}\0{text}")]
        )
    )


def explicit_keys(app: Any, names: Sequence[str], key: str, *, debounced: bool) -> str:
    """Without encryption keys, the SQL function ``enqueue`` comes to the same."""
    texts, keyring = (f"{name}\0{key}" + "\0" * debounced for name in names), Keyring.of(app)
    return joined([[digest[:_UNIQUE_LENGTH] for digest in _digests(keyring, text)] for text in texts])


def _digests(keyring: Keyring, text: str) -> list[str]:
    return keyring.digests(text.encode(errors="surrogatepass")) if keyring.ids else [_plain_digest(text)]


def _plain_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def _text_of(flow: FlowControl, by: Sequence[Steps] | None, payload: Payload) -> str:
    """The values without their names, so that an argument can be renamed."""
    if by is None:
        others = sorted(payload.keys() - set(flow.named))
        return _to_json([others, [_value_at(flow, (name,), payload) for name in (*flow.named, *others)]])
    return _to_json([_value_at(flow, steps, payload) for steps in by])


def _value_at(flow: FlowControl, steps: Steps, payload: Payload) -> Any:
    name = steps[0]
    try:
        value = payload[name] if name in payload else flow.defaults.get(name)
        for step in steps[1:]:
            value = part_of(value, step)
        return _comparable(value)
    except (TypeError, RecursionError) as error:
        if name not in payload:
            # A default such as object(), which no caller can pass.
            return {"": "default"}
        cause = str(error) if isinstance(error, TypeError) else "is nested too deeply"
    raise NoKeyError(
        f"No key can be made of the argument {name!r} of {flow.task}, because it {cause}. "
        "Have by= name arguments that JSON can hold."
    )


def part_of(value: Any, step: str) -> Any:
    """None if there is no such part."""
    if not isinstance(value, Mapping | list | tuple):
        value = _comparable(value)
    if isinstance(value, Mapping):
        return value[step] if step in value else next((value[key] for key in value if str(key) == step), None)
    if isinstance(value, list | tuple) and step.isdecimal() and int(step) < len(value):
        return value[int(step)]
    return None


def _comparable(value: Any) -> Any:
    """Plain JSON, the same before and after a serializer, and for values that Python holds to be equal."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, enum.Enum):
        return _comparable(value.value)
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {
            key if isinstance(key, str) else _to_json(_comparable(key)): _comparable(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_comparable, value), key=_to_json)
    if isinstance(value, uuid.UUID):
        return str(value)
    if isinstance(value, Decimal):
        return str(value.as_integer_ratio() if value.is_finite() and abs(value.adjusted()) < 1000 else value)
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(timezone.utc)
    try:
        encoded = JSONEncoder().default(value)
    except TypeError:
        raise TypeError(f"holds a value of the type {type(value).__name__}") from None
    return _comparable(encoded)
