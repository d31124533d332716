"""A function's type hints as JSON Schemas, one for each parameter."""

import collections.abc
import dataclasses
import datetime
import decimal
import enum
import inspect
import json
import types
import typing
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from celery_workhorse.contracts import sources
from celery_workhorse.contracts.errors import ContractDefinitionError, Kind
from celery_workhorse.contracts.json_values import json_view

Document = dict[str, Any]

# Known here, so that pydantic is needed only for its own types.
_SIMPLE: dict[object, Document] = {
    str: {"type": "string"},
    bytes: {"type": "string", "format": "binary"},
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: {"type": "number"},
    type(None): {"type": "null"},
    decimal.Decimal: {"type": ["string", "number"], "format": "decimal"},
    uuid.UUID: {"type": "string", "format": "uuid"},
    datetime.datetime: {"type": "string", "format": "date-time"},
    datetime.date: {"type": "string", "format": "date"},
    datetime.time: {"type": "string", "format": "time"},
}
# Kombu's JSON hands these to the function as objects, so one of them cannot stand in for a string.
OBJECT_FORMATS = frozenset(schema["format"] for schema in _SIMPLE.values() if "format" in schema)

_ARRAYS = (
    *(list, tuple, set, frozenset, collections.abc.Sequence, collections.abc.MutableSequence),
    *(collections.abc.Set, collections.abc.Iterable, collections.abc.Collection),
)
_OBJECTS = (dict, collections.abc.Mapping, collections.abc.MutableMapping)
# By name, because typing and typing_extensions each have their own.
_QUALIFIERS = ("Required", "NotRequired", "ReadOnly")
_CONSTRAINT_PACKAGES = ("pydantic", "annotated_types")


class Hints(NamedTuple):
    """A parameter without a hint is in neither. That of ``*args`` or ``**kwargs`` describes one value."""

    schemas: dict[str, Document]
    # Why a hint has no schema.
    unreadable: dict[str, str]


def of_parameters(function: Callable[..., Any]) -> Hints:
    hints = Hints({}, {})
    for name, parameter in inspect.signature(function).parameters.items():
        _add(hints, function, name, parameter.annotation, "payload")
        if parameter.default is None and name in hints.schemas:
            schema = dict(hints.schemas[name])
            definitions = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
            hints.schemas[name] = {**_either([schema, _SIMPLE[type(None)]]), **definitions}
    return hints


def of_result(function: Callable[..., Any], name: str) -> Hints:
    hints = Hints({}, {})
    _add(hints, function, name, inspect.signature(function).return_annotation, "result")
    return hints


def _add(hints: Hints, function: Callable[..., Any], name: str, annotation: Any, kind: Kind) -> None:
    if annotation is inspect.Parameter.empty:
        return
    scope, reader = getattr(inspect.unwrap(function), "__globals__", {}), _Reader(kind)
    try:
        # One at a time: a name that is imported only for type checking must not spoil the others.
        holder = types.SimpleNamespace(__annotations__={name: annotation})
        schema = reader.schema(typing.get_type_hints(holder, scope, include_extras=True)[name])
    except Exception as error:  # A hint that is text is run as code.
        hints.unreadable[name] = " ".join(str(error).split()).rstrip(".")
    else:
        hints.schemas[name] = {**schema, "$defs": reader.definitions} if reader.definitions else schema


def move_definitions(schema: Document, definitions: Document) -> Document:
    """The schema without its ``$defs``, which are added to ``definitions`` under new names."""
    prefix = f"{len(definitions)}-"
    moved: Document = json.loads(
        json.dumps(schema).replace('"$ref": "#/$defs/', f'"$ref": "#/$defs/{prefix}')
    )
    definitions.update({prefix + name: part for name, part in moved.pop("$defs", {}).items()})
    return moved


class _Reader:
    def __init__(self, kind: Kind) -> None:
        self.definitions: Document = {}
        self._kind = kind
        # The classes whose fields are being read, each with its name in ``definitions`` if it holds itself.
        self._open: dict[type, str | None] = {}

    def schema(self, hint: Any) -> Document:
        origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
        if hint is Any or hint is object:
            return {}
        if isinstance(hint, typing.NewType):
            return self.schema(hint.__supertype__)
        if getattr(origin, "_name", None) in _QUALIFIERS or (
            origin is typing.Annotated and not any(map(_is_constraint, arguments[1:]))
        ):
            return self.schema(arguments[0])
        if origin in (typing.Union, types.UnionType):
            return _either([self.schema(argument) for argument in arguments])
        if origin is typing.Literal or isinstance(hint, enum.EnumMeta):
            members: list[Any] = list(arguments or hint)
            return {"enum": json_view([m.value if isinstance(m, enum.Enum) else m for m in members])[0]}
        if origin is tuple and arguments and arguments[-1] is not ...:
            items = [self.schema(argument) for argument in arguments]
            return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}
        if origin in _ARRAYS:
            return {"type": "array", **self._under("items", arguments[:1])}
        if origin in _OBJECTS:
            return {"type": "object", **self._under("additionalProperties", arguments[1:])}
        if _is_plain_record(hint):
            return self._record(hint)
        return _SIMPLE.get(origin) or self._by_pydantic(hint)

    def _under(self, keyword: str, hints: tuple[Any, ...]) -> Document:
        schema = self.schema(hints[0]) if hints else {}
        return {keyword: schema} if schema else {}

    def _record(self, cls: type) -> Document:
        if cls in self._open:
            name = self._open[cls] = self._open[cls] or str(len(self.definitions))
            self.definitions[name] = {}
            return {"$ref": f"#/$defs/{name}"}
        self._open[cls] = None
        fields = typing.get_type_hints(cls, include_extras=True)
        required = _required_fields(cls, fields)
        schema = {
            "type": "object",
            "properties": {field: self.schema(fields[field]) for field in required},
            "required": [field for field in required if required[field]],
        }
        if own_name := self._open.pop(cls):
            self.definitions[own_name] = schema
            return {"$ref": f"#/$defs/{own_name}"}
        return schema

    def _by_pydantic(self, hint: Any) -> Document:
        try:
            # As the item of a list, where even a bare secret has a place.
            listed, _ = sources.schema_of_type(types.GenericAlias(list, (hint,)), self._kind)
        except ContractDefinitionError:
            raise TypeError(f"{getattr(hint, '__name__', hint)} has no JSON Schema") from None
        schema: Document = move_definitions(listed, self.definitions).get("items", {})
        return schema


def _is_constraint(metadata: object) -> bool:
    return type(metadata).__module__.partition(".")[0] in _CONSTRAINT_PACKAGES


def _is_plain_record(hint: Any) -> bool:
    """A dataclass or a TypedDict that says nothing to pydantic."""
    return (
        isinstance(hint, type)
        and (dataclasses.is_dataclass(hint) or hasattr(hint, "__required_keys__"))
        and not any(name.startswith("__pydantic_") for name in dir(hint))
    )


def _required_fields(cls: Any, hints: dict[str, Any]) -> dict[str, bool]:
    if dataclasses.is_dataclass(cls):
        return {
            field.name: field.default is field.default_factory is dataclasses.MISSING
            for field in dataclasses.fields(cls)
        }
    # __required_keys__ misses a qualifier in a hint that is text.
    marks = {name: getattr(typing.get_origin(hint), "_name", None) for name, hint in hints.items()}
    return {
        name: mark == "Required" or (mark != "NotRequired" and name in cls.__required_keys__)
        for name, mark in marks.items()
    }


def _either(schemas: list[Document]) -> Document:
    if not all(schemas):
        return {}
    if all(list(schema) == ["type"] for schema in schemas):
        names = [s["type"] if isinstance(s["type"], list) else [s["type"]] for s in schemas]
        return {"type": list(dict.fromkeys(name for some in names for name in some))}
    members = [one for s in schemas for one in (s["anyOf"] if list(s) == ["anyOf"] else [s])]
    return {"anyOf": [member for index, member in enumerate(members) if member not in members[:index]]}
