"""The source of a first contract, from a function's signature and type hints."""

import collections.abc
import datetime
import decimal
import enum
import inspect
import json
import re
import types
import typing
import uuid
from collections.abc import Callable
from typing import Any

from celery_workhorse.contracts import canonical, sources
from celery_workhorse.contracts.binding import Function
from celery_workhorse.contracts.errors import Kind
from celery_workhorse.contracts.json_values import json_view

# Known here, so that the command needs pydantic only for the user's own classes.
_SIMPLE: dict[object, dict[str, Any]] = {
    str: {"type": "string"},
    bytes: {"type": "string"},
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: {"type": "number"},
    type(None): {"type": "null"},
    decimal.Decimal: {"type": ["string", "number"]},
    uuid.UUID: {"type": "string", "format": "uuid"},
    datetime.datetime: {"type": "string", "format": "date-time"},
    datetime.date: {"type": "string", "format": "date"},
    datetime.time: {"type": "string", "format": "time"},
}
_ARRAYS = (list, tuple, collections.abc.Sequence, collections.abc.Iterable, collections.abc.Collection)
_OBJECTS = (dict, collections.abc.Mapping, collections.abc.MutableMapping)

_SOUNDS_SECRET = re.compile("passw|secret|token|credential|(api|private|access)_?key", re.IGNORECASE)
_WIDTH = 88


def scaffold(task: str, function: Callable[..., Any]) -> str:
    payload_hints, result_hints = _Hints(function, "payload"), _Hints(function, "result")
    signature = inspect.signature(function)
    payload: dict[str, Any] = {"type": "object", "properties": {}, "required": []}
    others: Any = False
    for name, parameter in signature.parameters.items():
        schema = payload_hints.describe(name, parameter.annotation, or_null=parameter.default is None)
        if parameter.kind is parameter.VAR_KEYWORD:
            others = schema or True
        elif parameter.kind is parameter.VAR_POSITIONAL:
            payload["properties"][name] = {"type": "array", "items": schema}
        else:
            payload["properties"][name] = schema
            if parameter.default is parameter.empty:
                payload["required"].append(name)
    payload = payload_hints.finish({**payload, "additionalProperties": others})
    result = result_hints.finish(result_hints.describe("the result", signature.return_annotation))

    secrets = canonical.secret_keys(payload)
    options = {
        "payload": payload,
        "result": result,
        # Spelled out, because the function's signature will move on while this version stays.
        "parameters": list(Function(function).parameters),
        "sensitive_payload_keys": sorted(secrets),
        "sensitive_result_keys": sorted(canonical.secret_keys(result) - {""}),
    }
    notes = payload_hints.notes + result_hints.notes
    notes += [
        f"{name} sounds secret. If it is, list it in sensitive_payload_keys."
        for name in payload["properties"]
        if _SOUNDS_SECRET.search(name) and name not in secrets
    ]
    lines = [
        "from celery_workhorse import Contract, Version",
        "",
        f"# For {task}. Give that task base=ContractTask and contract=CONTRACT.",
        *(f"# {note}" for note in notes),
        "CONTRACT = Contract(",
        "    Version(",
        "        1,",
        *(f"        {name}={_source(value, 8, len(name) + 1)}," for name, value in options.items() if value),
        "    ),",
        "    # Logs what it would refuse, and lets it pass. Remove this once the log stays quiet.",
        "    enforce=False,",
        ")",
    ]
    return "\n".join(lines)


class _Hints:
    """Turns the hints of one function into the parts of one schema."""

    def __init__(self, function: Callable[..., Any], kind: Kind) -> None:
        self.notes: list[str] = []
        self._kind = kind
        self._scope = getattr(inspect.unwrap(function), "__globals__", {})
        self._definitions: dict[str, Any] = {}

    def describe(self, name: str, annotation: Any, *, or_null: bool = False) -> dict[str, Any]:
        if annotation is inspect.Parameter.empty:
            self.notes.append(f"Anything passes as {name}: it has no type hint.")
            return {}
        try:
            # One at a time: a name that is imported only for type checking must not spoil the others.
            holder = types.SimpleNamespace(__annotations__={name: annotation})
            hint = typing.get_type_hints(holder, self._scope, include_extras=True)[name]
            schema = self._schema(hint)
        except Exception as error:  # A hint that is text is run as code.
            cause = " ".join(str(error).removeprefix("as a type: ").split())
            self.notes.append(f"Anything passes as {name}: {cause}")
            return {}
        return _either([schema, _SIMPLE[type(None)]]) if or_null else schema

    def finish(self, schema: dict[str, Any]) -> dict[str, Any]:
        return {**schema, "$defs": self._definitions} if self._definitions else schema

    def _schema(self, hint: Any) -> dict[str, Any]:
        origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
        if hint is Any or hint is object:
            return {}
        if isinstance(hint, typing.NewType):
            return self._schema(hint.__supertype__)
        if origin in (typing.Union, types.UnionType):
            return _either([self._schema(argument) for argument in arguments])
        if origin is typing.Literal:
            return {"enum": json_view(arguments)[0]}
        if isinstance(hint, enum.EnumMeta):
            members: list[Any] = list(hint)
            return {"enum": json_view([member.value for member in members])[0]}
        if origin is tuple and arguments and arguments[-1] is not ...:
            items = [self._schema(argument) for argument in arguments]
            return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}
        if origin in _ARRAYS:
            return {"type": "array", **self._under("items", arguments[:1])}
        if origin in _OBJECTS:
            return {"type": "object", **self._under("additionalProperties", arguments[1:])}
        return _SIMPLE.get(origin) or self._by_pydantic(hint)

    def _under(self, keyword: str, hints: tuple[Any, ...]) -> dict[str, Any]:
        schema = self._schema(hints[0]) if hints else {}
        return {keyword: schema} if schema else {}

    def _by_pydantic(self, hint: Any) -> dict[str, Any]:
        # As the item of a list, where even a bare secret has a place.
        listed, _ = sources.schema_of_type(types.GenericAlias(list, (hint,)), self._kind)
        prefix = f"{len(self._definitions)}-"
        listed = json.loads(json.dumps(listed).replace('"#/$defs/', f'"#/$defs/{prefix}'))
        self._definitions.update({prefix + name: part for name, part in listed.get("$defs", {}).items()})
        schema: dict[str, Any] = listed.get("items", {})
        return schema


def _either(schemas: list[dict[str, Any]]) -> dict[str, Any]:
    if not all(schemas):
        return {}
    if all(list(schema) == ["type"] for schema in schemas):
        names = [s["type"] if isinstance(s["type"], list) else [s["type"]] for s in schemas]
        return {"type": list(dict.fromkeys(name for some in names for name in some))}
    members = [one for s in schemas for one in (s["anyOf"] if list(s) == ["anyOf"] else [s])]
    return {"anyOf": [member for index, member in enumerate(members) if member not in members[:index]]}


def _source(value: Any, indent: int = 0, lead: int | None = None) -> str:
    """A Python literal as a formatter would lay it out. Without the width that ``lead``s it, on one line."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, dict | list):
        return repr(value)
    start, end = "{}" if isinstance(value, dict) else "[]"
    keys = [f"{_source(key)}: " for key in value] if isinstance(value, dict) else [""] * len(value)
    items = list(zip(keys, value.values() if isinstance(value, dict) else value, strict=True))
    flat = start + ", ".join(key + _source(item) for key, item in items) + end
    if lead is None or indent + lead + len(flat) < _WIDTH:
        return flat
    lines = [f"{' ' * (indent + 4)}{key}{_source(item, indent + 4, len(key))}," for key, item in items]
    return "\n".join([start, *lines, " " * indent + end])
