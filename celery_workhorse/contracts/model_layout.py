"""Where a type keeps its fields: under which keys pydantic writes and reads them, and which are JSON text.

Pydantic writes a model in one spelling and may read it in another. A layout, which is taken from the
type's core schema, holds both. Its parts are made when they are first used, since types can be recursive.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

# The keys and list indexes that lead to a value, as in pydantic's AliasPath.
Location = tuple[str | int, ...]

# What a value may be: one part for each member of a union.
Layout = tuple["Part", ...]

_SEQUENCES = frozenset({"list", "set", "frozenset", "deque", "generator", "tuple", "named-tuple"})
_MAPPINGS = frozenset({"dict", "ordered-dict", "counter", "frozendict"})
_RECORDS = frozenset({"model", "dataclass", "typed-dict"})


@dataclasses.dataclass(frozen=True)
class Field:
    name: str
    layout: Layout
    # Its key in a payload's schema.
    schema_key: str
    serialization_alias: str
    # Where validation looks for it, in order.
    locations: tuple[Location, ...]
    excluded: bool

    @property
    def spellings(self) -> set[Location]:
        return {(self.name,), (self.schema_key,), (self.serialization_alias,), *self.locations}


class Part:
    """``kind`` is record, sequence, mapping, json or secret, or else the type of the core schema."""

    def __init__(self, kind: str, schema: Mapping[str, Any], reader: "_Reader", by_alias: bool) -> None:
        self.kind = kind
        self.schema = schema
        self.cls: Any = schema.get("cls") if schema["type"] in ("model", "dataclass") else None
        self.config: Mapping[str, Any] = schema.get("config", {})
        self._reader = reader
        self._by_alias = by_alias

    @functools.cached_property
    def children(self) -> list[Layout]:
        """The layouts of what it holds. A tuple has one for each position."""
        if self.kind == "record":
            return [field.layout for field in self.fields]
        if self.kind not in ("sequence", "mapping", "json", "secret"):
            return []
        names = ("items_schema", "values_schema", "fields", "json_schema", "schema")
        held = next((self.schema[name] for name in names if name in self.schema), {"type": "any"})
        return [
            self._reader.read(one, self._by_alias) for one in (held if isinstance(held, list) else [held])
        ]

    def child(self, index: int = 0) -> Layout:
        return self.children[min(index, len(self.children) - 1)] if self.children else ()

    @functools.cached_property
    def _body(self) -> Mapping[str, Any]:
        """The schema that lists a record's fields, below any validators."""
        schema = self.schema
        while schema["type"] not in ("model-fields", "dataclass-args", "typed-dict") and "schema" in schema:
            schema = schema["schema"]
        return schema

    @functools.cached_property
    def fields(self) -> list[Field]:
        listed = self._body.get("fields", {})
        named = listed.items() if isinstance(listed, dict) else [(one["name"], one) for one in listed]
        return [self._field(name, schema) for name, schema in named if not schema.get("init_only")]

    def _field(self, name: str, schema: Mapping[str, Any]) -> Field:
        alias = schema.get("validation_alias", name)
        choices = [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
        aliases = [tuple(choice) for choice in choices]
        locations = aliases if self.config.get("validate_by_alias", True) else []
        if takes_names(self.config):
            locations = [*locations, (name,)]
        return Field(
            name,
            self._reader.read(schema["schema"], self._by_alias),
            next((one[0] for one in aliases if len(one) == 1 and self._by_alias), name),
            schema.get("serialization_alias", name),
            tuple(dict.fromkeys(locations)),
            bool(schema.get("serialization_exclude")),
        )

    @functools.cached_property
    def computed_keys(self) -> set[str]:
        computed = self._body.get("computed_fields") or ()
        keys = {key for one in computed for key in (one["property_name"], one.get("alias")) if key}
        return keys - self.keys_read

    @functools.cached_property
    def keys_read(self) -> set[str | int]:
        return {location[0] for field in self.fields for location in field.locations}

    @property
    def extra(self) -> str:
        """What validation does with other keys: ignore, allow or forbid."""
        return str(self._body.get("extra_behavior") or self.config.get("extra_fields_behavior") or "ignore")


def takes_names(config: Mapping[str, Any]) -> bool:
    return bool(config.get("populate_by_name") or config.get("validate_by_name"))


def payload_uses_aliases(config: Mapping[str, Any]) -> bool:
    """Whether a payload's schema lists the fields of a model or a dataclass by alias."""
    return bool(config.get("serialize_by_alias")) or not takes_names(config)


def is_secret_schema(schema: Mapping[str, Any]) -> bool:
    """Pydantic leaves no mark on the schema of a ``Secret[T]`` but the functions in it."""
    functions = (
        schema.get("serialization", {}).get("function"),
        schema.get("json_schema", {}).get("function", {}).get("function"),
    )
    return any(map(is_secret_function, functions))


def is_secret_function(function: Any) -> bool:
    in_pydantic = getattr(function, "__module__", None) == "pydantic.types"
    return in_pydantic and "secret" in getattr(function, "__qualname__", "").lower()


class _Reader:
    def __init__(self) -> None:
        self._definitions: dict[str, Any] = {}
        self._parts: dict[tuple[int, bool], Part] = {}

    def read(self, schema: Mapping[str, Any], by_alias: bool) -> Layout:
        kind = schema["type"]
        if kind == "definitions":
            self._definitions.update({one["ref"]: one for one in schema["definitions"]})
        elif kind == "definition-ref":
            # The JSON Schema of a definition is generated outside the models that use it.
            return self.read(self._definitions[schema["schema_ref"]], True)
        elif kind in ("model", "dataclass"):
            config = getattr(schema["cls"], "model_config" if kind == "model" else "__pydantic_config__", {})
            by_alias = payload_uses_aliases(config)
        if kind == "json-or-python" and is_secret_schema(schema):
            kind = "secret"
        elif kind in _RECORDS and not schema.get("root_model"):
            kind = "record"
        elif kind in _SEQUENCES or kind in _MAPPINGS:
            kind = "sequence" if kind in _SEQUENCES else "mapping"
        elif kind != "json" and (members := _members(schema)):
            return tuple(part for member in members for part in self.read(member, by_alias))
        return (self._parts.setdefault((id(schema), by_alias), Part(kind, schema, self, by_alias)),)


_NONE = {"type": "none"}


def _members(schema: Mapping[str, Any]) -> list[Any]:
    """The schemas to which a union, a validator or a default hands its value."""
    if schema["type"] == "nullable":
        return [schema["schema"], _NONE]
    if "choices" in schema:
        choices = schema["choices"].values() if isinstance(schema["choices"], dict) else schema["choices"]
        return [choice[0] if isinstance(choice, tuple) else choice for choice in choices]
    if "steps" in schema:
        return list(schema["steps"][:1])
    return [schema[name] for name in ("schema", "lax_schema", "json_schema") if name in schema][:1]


@functools.lru_cache(maxsize=1024)
def adapter_of(cls: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(cls)


@functools.lru_cache(maxsize=1024)
def layout_of_class(cls: Any) -> Layout:
    return layout_of(adapter_of(cls))


def layout_of(adapter: Any) -> Layout:
    # Indexing builds a schema that pydantic has deferred.
    return _Reader().read(dict(adapter.core_schema), True)


def of_kind(layout: Layout, kind: str) -> list[Part]:
    return [part for part in layout if part.kind == kind]


def item_layout(layout: Layout, index: int) -> Layout:
    return tuple(one for part in layout if part.kind == "sequence" for one in part.child(index))


def value_layout(layout: Layout, key: object) -> Layout:
    """The layout of what a dict holds under the key."""
    in_mappings = [part.child() for part in of_kind(layout, "mapping")]
    in_records = [
        field.layout for part in of_kind(layout, "record") for field in part.fields if field.schema_key == key
    ]
    return tuple(part for found in (*in_mappings, *in_records) for part in found)


def reachable(layout: Layout) -> Iterator[Part]:
    seen = set(layout)
    waiting = list(seen)
    while waiting:
        part = waiting.pop()
        yield part
        new = {inner for child in part.children for inner in child} - seen
        seen |= new
        waiting.extend(new)
