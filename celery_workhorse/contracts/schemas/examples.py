"""A few small values for a schema in jsonschema-rs's canonical form, with no random generator.

They lie at the schema's bounds, where random values seldom fall. The caller must validate them.
The gate tries these first, because they need no Hypothesis, which is an extra and is slow on large schemas.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import jsonschema_rs

from celery_workhorse.contracts.schemas import keywords

_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_TEXTS = ("a", "0", "A", "-", " ")
_FORMATS = {
    "date": "2030-01-02",
    "date-time": "2030-01-02T03:04:05Z",
    "duration": "P1D",
    "email": "a@example.com",
    "ipv4": "192.0.2.1",
    "ipv6": "::1",
    "time": "03:04:05Z",
    "uri": "https://example.com",
    "uuid": "00000000-0000-4000-8000-000000000000",
}

# These bound the work for any schema: values kept for each part, parts visited, nesting, and lengths.
_KEPT, _VISITS, _DEPTH, _LENGTH = 4, 5000, 16, 100_000


def examples(document: Any) -> list[Any]:
    return _Search(document).of(document, 0)


class _Search:
    def __init__(self, document: Any) -> None:
        self._targets = keywords.targets(document)
        self._definitions = document.get("$defs", {}) if isinstance(document, dict) else {}
        self._visits = 0

    def of(self, schema: Any, depth: int) -> list[Any]:
        self._visits += 1
        if schema is False or depth > _DEPTH or self._visits > _VISITS:
            return []
        schema = {} if schema is True else schema
        try:
            validator = jsonschema_rs.Draft202012Validator(
                {**schema, "$defs": self._definitions}, validate_formats=True, offline=True
            )
        except (ValueError, jsonschema_rs.ReferencingError):
            return []
        return list(itertools.islice(filter(validator.is_valid, self._candidates(schema, depth + 1)), _KEPT))

    def _candidates(self, schema: dict[str, Any], depth: int) -> Iterator[Any]:
        yield from [schema["const"]] if "const" in schema else schema.get("enum", ())
        parts = [part for keyword in ("anyOf", "oneOf", "allOf") for part in schema.get(keyword, ())]
        for part in [self._targets.get(schema.get("$ref", ""), False), *parts]:
            yield from self.of(part, depth)
        kinds = schema.get("type", _TYPES)
        for kind in [kinds] if isinstance(kinds, str) else kinds:
            if kind == "string":
                yield _FORMATS.get(schema.get("format", ""), "a")
                length = min(schema.get("minLength", 0), _LENGTH)
                yield from (text * (length + extra) for extra in (0, 1) for text in _TEXTS)
            elif kind in ("integer", "number"):
                yield from _numbers(schema)
            elif kind == "array":
                yield from self._arrays(schema, depth)
            elif kind == "object":
                yield from self._objects(schema, depth)
            else:
                yield from (True, False) if kind == "boolean" else (None,)

    def _arrays(self, schema: dict[str, Any], depth: int) -> Iterator[Any]:
        length = min(schema.get("minItems", 0), _LENGTH)
        if not length and "contains" not in schema:
            yield []
            return
        first = [value for part in schema.get("prefixItems", ()) for value in self.of(part, depth)[:1]]
        items = self.of(schema.get("items", True), depth)
        yield first[:length]
        yield [*first, *items][:length]
        wanted = self._both(schema.get("items", True), schema["contains"]) if "contains" in schema else False
        for item in [*self.of(wanted, depth), *items]:
            yield [*first, *[item] * max(1, length - len(first))]

    def _both(self, one: Any, other: Any) -> Any:
        """One schema for what meets both, with their keywords merged."""
        try:
            both = {"allOf": [one, other], "$defs": self._definitions}
            return jsonschema_rs.canonicalize(both, validate_formats=True, offline=True).to_json_schema()
        except (ValueError, jsonschema_rs.ReferencingError, jsonschema_rs.canonical.CanonicalizationError):
            return other

    def _objects(self, schema: dict[str, Any], depth: int) -> Iterator[Any]:
        properties, others = schema.get("properties", {}), schema.get("additionalProperties", True)
        smallest = {}
        for name in schema.get("required", ()):
            if not (values := self.of(properties.get(name, others), depth)):
                return
            smallest[name] = values[0]
        yield smallest
        if schema.keys() & {"not", "allOf", "minProperties"}:
            for name in (*properties, *self.of(schema.get("propertyNames", False), depth), "other"):
                if isinstance(name, str):
                    for value in self.of(properties.get(name, others), depth):
                        yield {**smallest, name: value}


def _numbers(schema: dict[str, Any]) -> Iterator[Any]:
    bounds = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
    step = schema.get("multipleOf", 1)
    for bound in [*(schema[keyword] for keyword in bounds if keyword in schema), 0]:
        if abs(bound) < 2**53 and step > 2**-53:
            near = math.floor(bound / step) * step
            yield from (bound, near, near + step, near - step, bound + 0.5, bound - 0.5)
