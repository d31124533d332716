"""The keywords of a bundle, and walking and comparing bundles.

A bundle is the one form in which schemas are stored, locked and read: a single document of draft 2020-12
whose references all start with ``#``.
"""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from celery_workhorse.contracts.pointers import Steps, split_pointer

DIALECT = "https://json-schema.org/draft/2020-12/schema"

HOLDS_ONE = {
    *("additionalProperties", "contains", "contentSchema", "else", "if", "items", "not", "propertyNames"),
    *("then", "unevaluatedItems", "unevaluatedProperties"),
}
HOLDS_LIST = {"allOf", "anyOf", "oneOf", "prefixItems"}
HOLDS_MAP = {"$defs", "dependentSchemas", "patternProperties", "properties"}
# These apply their subschemas to the value itself, not to a part of it.
IN_PLACE = {"allOf", "anyOf", "dependentSchemas", "else", "if", "not", "oneOf", "then"}
ANNOTATIONS = {
    *("$comment", "$id", "$schema", "contentEncoding", "contentMediaType", "contentSchema", "default"),
    *("deprecated", "description", "examples", "format", "readOnly", "title", "writeOnly"),
}
ASSERTIONS = {
    *("$anchor", "$ref", "const", "dependentRequired", "enum", "exclusiveMaximum", "exclusiveMinimum"),
    *("maxContains", "maximum", "maxItems", "maxLength", "maxProperties", "minContains", "minimum"),
    *("minItems", "minLength", "minProperties", "multipleOf", "pattern", "required", "type", "uniqueItems"),
}
STANDARD = HOLDS_ONE | HOLDS_LIST | HOLDS_MAP | ANNOTATIONS | ASSERTIONS

# Two rules that draft 2020-12 cannot express. At the root: ``format`` is a rule throughout the bundle.
CHECK_FORMATS = "x-check-formats"
# Beside ``type``: 1.0 is not an integer, as in draft 4.
STRICT_INTEGER = "x-strict-integer"
EXTENSIONS = {CHECK_FORMATS, STRICT_INTEGER}


def children(schema: Any) -> Iterator[tuple[Steps, Any]]:
    if not isinstance(schema, dict):
        return
    for keyword, value in schema.items():
        if keyword in HOLDS_ONE:
            yield (keyword,), value
        elif keyword in HOLDS_LIST and isinstance(value, list):
            yield from (((keyword, str(index)), item) for index, item in enumerate(value))
        elif keyword in HOLDS_MAP and isinstance(value, dict):
            yield from (((keyword, name), item) for name, item in value.items())


def subschemas(schema: Any, path: Steps) -> Iterator[tuple[Steps, Any]]:
    yield path, schema
    for step, child in children(schema):
        yield from subschemas(child, path + step)


def reference_paths(schemas: dict[Steps, Any]) -> dict[str, Steps]:
    """Where each ``$ref`` among a bundle's subschemas leads. One that leads nowhere is left out."""
    objects = {path: schema for path, schema in schemas.items() if isinstance(schema, dict)}
    anchors = {schema["$anchor"]: path for path, schema in objects.items() if "$anchor" in schema}
    found = {}
    for reference in {schema["$ref"] for schema in objects.values() if "$ref" in schema}:
        fragment = unquote(reference[1:])
        path = split_pointer(fragment) if fragment[:1] in ("", "/") else anchors.get(fragment)
        if reference.startswith("#") and path is not None and path in schemas:
            found[reference] = path
    return found


def targets(document: Any) -> dict[str, Any]:
    """The subschema that each ``$ref`` of a bundle leads to."""
    schemas = dict(subschemas(document, ()))
    return {reference: schemas[path] for reference, path in reference_paths(schemas).items()}


def checks_formats(document: Any) -> bool:
    return isinstance(document, dict) and CHECK_FORMATS in document


def essence(schema: Any) -> Any:
    """The schema without what cannot change a verdict: annotations, and the order of unordered lists."""
    if not isinstance(schema, dict):
        return schema
    kept: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in ANNOTATIONS:
            continue
        if keyword in HOLDS_ONE:
            value = essence(value)
        elif keyword in HOLDS_LIST:
            value = [essence(item) for item in value]
        elif keyword in HOLDS_MAP:
            value = {name: essence(item) for name, item in value.items()}
        else:
            value = _in_fixed_order(keyword, value)
        kept[keyword] = value
    return kept or True


def _in_fixed_order(keyword: str, value: Any) -> Any:
    if keyword not in ("enum", "required", "type"):
        return value
    return sorted(value if isinstance(value, list) else [value], key=_text)


def _text(value: Any) -> str:
    # Values are compared as text, because Python holds True equal to 1.
    return json.dumps(value, sort_keys=True)


def same_meaning(first: Any, second: Any, only: tuple[Any, Any] | None = None) -> bool:
    """Whether two bundles have the same rules, wherever they define them and whatever they call them.

    ``only`` is a subschema of each, to compare in the place of the whole.
    """
    if only is None and _text(first) == _text(second):
        return True
    left, right = _Rules(first), _Rules(second)
    waiting = [only or (first, second)]
    compared = set()
    while waiting:
        one, other = waiting.pop()
        if (id(one), id(other)) in compared:
            continue
        compared.add((id(one), id(other)))
        (own, parts), (other_own, other_parts) = left.of(one), right.of(other)
        if own != other_own or parts.keys() != other_parts.keys():
            return False
        waiting += [(parts[step], other_parts[step]) for step in parts]
    return True


class _Rules:
    def __init__(self, document: Any) -> None:
        self._targets = targets(document)
        self._skipped = ANNOTATIONS | {"$anchor", "$defs", CHECK_FORMATS}
        if checks_formats(document):
            self._skipped.remove("format")

    def of(self, schema: Any) -> tuple[str, dict[Steps, Any]]:
        """A subschema's own rules as text, and the subschemas that it applies."""
        if not isinstance(schema, dict):
            return _text({} if schema is True else schema), {}
        rules = {keyword: value for keyword, value in schema.items() if keyword not in self._skipped}
        parts = dict(children(rules))
        if "$ref" in rules:
            target = parts["$ref",] = self._targets[rules.pop("$ref")]
            if not rules:
                return self.of(target)
        own = rules.keys() - HOLDS_ONE - HOLDS_LIST - HOLDS_MAP
        return _text({keyword: _in_fixed_order(keyword, rules[keyword]) for keyword in own}), parts
