"""A schema from a pydantic model, a dataclass, a TypedDict or any other type that pydantic can describe."""

import contextlib
import functools
import operator
import sys
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic
import typing_extensions
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from celery_workhorse.contracts import canonical, model_layout
from celery_workhorse.contracts.errors import ContractDefinitionError, Kind
from celery_workhorse.contracts.sensitive import Keys

# What str() makes of a finite Decimal. Pydantic's own pattern varies by release, and needs lookahead.
_DECIMAL = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"


def schema_of(annotation: Any, kind: Kind) -> tuple[Any, Keys]:
    """The schema, and the keys that hold a secret type."""
    # A payload is what the type accepts; a result is what it writes.
    mode: Any = "validation" if kind == "payload" else "serialization"
    try:
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(_portable(annotation))
        document = canonical.form(adapter.json_schema(mode=mode, schema_generator=_MessageSchemaGenerator))
        keys = canonical.secret_keys(document)
        if keys:
            # A caller may spell a secret's key either way, and an open schema lets both through.
            for by_alias in (True, False):
                spelled = adapter.json_schema(mode=mode, by_alias=by_alias, schema_generator=_Generator)
                keys |= canonical.secret_keys(canonical.form(spelled))
    except (pydantic.PydanticUserError, NameError) as error:
        raise ContractDefinitionError(f"as a type: {str(error).splitlines()[0]}") from None
    if "" in keys:
        raise ContractDefinitionError("as a type: only a key can be hidden, so put the secret in a field.")
    return document, keys


def layout(annotation: Any) -> model_layout.Layout:
    return model_layout.layout_of(pydantic.TypeAdapter(_portable(annotation)))


class _Generator(GenerateJsonSchema):
    def default_schema(self, schema: Any) -> JsonSchemaValue:
        # A default is no part of a payload. It may be a secret, and the schema is stored and shown.
        return self.generate_inner(schema["schema"])

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        number = self.float_schema({"type": "float"})
        bounds = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
        number.update({keyword: float(schema[name]) for name, keyword in bounds.items() if name in schema})
        return {"anyOf": [number, {"type": "string", "pattern": _DECIMAL}]}

    def json_or_python_schema(self, schema: Any) -> JsonSchemaValue:
        described = super().json_or_python_schema(schema)
        return {**described, **canonical.SECRET} if _serializes_a_secret(schema) else described

    def ser_schema(self, schema: Any) -> JsonSchemaValue | None:
        return None if _serializes_a_secret({"serialization": schema}) else super().ser_schema(schema)

    def tagged_union_schema(self, schema: Any) -> JsonSchemaValue:
        described = dict(super().tagged_union_schema(schema))
        # The tags keep the members apart already, or a function does, which oneOf could not follow.
        described["anyOf"] = described.pop("oneOf")
        if tag := described.pop("discriminator", {}).get("propertyName"):
            # Pydantic needs the tag to choose a member, even where that member has a default for it.
            name = schema["discriminator"]
            by_name = isinstance(name, list) and not self.by_alias
            described.update(type="object", required=[name[0][0] if by_name else tag])
        return described


def _serializes_a_secret(schema: Mapping[str, Any]) -> bool:
    return model_layout.is_secret_function(schema.get("serialization", {}).get("function"))


class _MessageSchemaGenerator(_Generator):
    """Lists a result's fields by the keys that it writes, and a payload's by keys that it reads."""

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        with self._spelling(schema["cls"].model_config):
            return super().model_schema(schema)

    def dataclass_schema(self, schema: Any) -> JsonSchemaValue:
        with self._spelling(getattr(schema["cls"], "__pydantic_config__", {})):
            return super().dataclass_schema(schema)

    @contextlib.contextmanager
    def _spelling(self, config: Mapping[str, Any]) -> Iterator[None]:
        outer = self.by_alias
        if self.mode == "validation":
            self.by_alias = model_layout.payload_uses_aliases(config)
        else:
            self.by_alias = bool(config.get("serialize_by_alias"))
        try:
            yield
        finally:
            self.by_alias = outer


def _portable(annotation: Any, within: tuple[Any, ...] = ()) -> Any:
    """Before Python 3.12 pydantic refuses ``typing.TypedDict``, so it gets a copy from typing_extensions."""
    if sys.version_info >= (3, 12) or annotation in within:
        return annotation
    if typing.is_typeddict(annotation):
        hints = typing_extensions.get_type_hints(annotation, include_extras=True)
        fields = {}
        for name, hint in hints.items():
            field = _portable(hint, (*within, annotation))
            qualifier: object = typing.get_origin(hint)
            marked = qualifier in (typing_extensions.Required, typing_extensions.NotRequired)
            optional = not marked and name in annotation.__optional_keys__
            fields[name] = operator.getitem(typing_extensions.NotRequired, field) if optional else field
        make: Any = typing_extensions.TypedDict
        copy = make(annotation.__name__, fields)
        copy.__pydantic_config__ = getattr(annotation, "__pydantic_config__", {})
        return copy
    arguments = typing.get_args(annotation)
    portable = tuple(_portable(argument, within) for argument in arguments)
    if all(map(operator.is_, portable, arguments)):
        return annotation
    origin: Any = typing.get_origin(annotation)
    if origin is types.UnionType:
        return functools.reduce(operator.or_, portable)
    return origin[portable if len(portable) > 1 else portable[0]]
