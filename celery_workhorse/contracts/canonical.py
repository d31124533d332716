"""One spelling for a generated schema.

A stored version never changes, but pydantic's output does: between its releases, and when a class is
renamed or the members of a union change places. None of that may read as a change of the contract.
"""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from celery_workhorse.contracts.errors import ContractDefinitionError
from celery_workhorse.contracts.pointers import Steps, pointer
from celery_workhorse.contracts.schemas import keywords
from celery_workhorse.contracts.sensitive import Keys

SECRET = {"format": "password", "writeOnly": True}

_DEFINITIONS = "#/$defs/"
# Whatever else a type adds is meant for other readers, such as OpenAPI tools.
_PLAIN = (keywords.ASSERTIONS - {"$anchor", "$ref"}) | {"description", *SECRET}

# How many types of a cycle a key leads through. Among n that refer to each other there are n! ways.
_RECURSIVE_TYPES = 3

# A type is written out wherever it is used, so types that share types can double at each level.
_MAX_PARTS = 50_000


def form(generated: dict[str, Any]) -> dict[str, Any]:
    """Definitions are written out in place, except recursive ones, which get numbers for names."""
    definitions = generated.get("$defs", {})
    recursive = {name for name in definitions if name in _reached(definitions[name], definitions)}
    numbers: dict[str, int] = {}
    parts = itertools.count(1)

    def visit(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        if next(parts) > _MAX_PARTS:
            raise ContractDefinitionError(
                f"as a type: written out, it has more than {_MAX_PARTS:,} parts. Give a schema with $defs."
            )
        if len(schema.get("allOf", ())) == 1:
            schema = {**schema["allOf"][0], **{k: v for k, v in schema.items() if k != "allOf"}}
        name = schema.get("$ref", "").removeprefix(_DEFINITIONS)
        if name in definitions and name not in recursive:
            return visit({**definitions[name], **{k: v for k, v in schema.items() if k != "$ref"}})
        kept = {keyword: value for keyword, value in schema.items() if keyword in _PLAIN}
        if name in recursive:
            kept["$ref"] = f"{_DEFINITIONS}{numbers.setdefault(name, len(numbers))}"
        elif name:
            # The profile refuses it, and says why.
            kept["$ref"] = schema["$ref"]
        # In sorted order, which decides the numbers.
        for keyword, value in sorted(schema.items()):
            if keyword in keywords.HOLDS_ONE - {"contentSchema"}:
                kept[keyword] = visit(value)
            elif keyword in keywords.HOLDS_LIST:
                kept[keyword] = [visit(item) for item in value]
            elif keyword in keywords.HOLDS_MAP - {"$defs"}:
                visited = {key: visit(value[key]) for key in sorted(value)}
                kept[keyword] = {key: visited[key] for key in value}
        return _simplified(kept)

    document: dict[str, Any] = visit(generated)
    written: dict[str, Any] = {}
    while len(written) < len(numbers):
        written[str(len(written))] = visit(definitions[list(numbers)[len(written)]])
    return {**document, "$defs": written} if written else document


def _simplified(schema: dict[str, Any]) -> dict[str, Any]:
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if "required" in schema:
        # Two fields may read the same key.
        schema["required"] = list(dict.fromkeys(schema["required"]))
    if "enum" in schema:
        schema.pop("type", None)
    for keyword in ("items", "propertyNames", "additionalProperties"):
        if keyword in schema and _allows_anything(schema[keyword]):
            # Beside properties it says that a model welcomes other keys, which a downgrade looks at.
            if keyword == "additionalProperties" and "properties" in schema:
                schema[keyword] = True
            else:
                del schema[keyword]
    # Only later releases describe the keys of a dict, and a key is a string whatever its type.
    if not _is_secret(schema.get("propertyNames")):
        schema.pop("propertyNames", None)
    if "anyOf" in schema:
        members = [
            member
            for outer in schema["anyOf"]
            for member in (outer["anyOf"] if list(outer) == ["anyOf"] else [outer])
        ]
        schema["anyOf"] = sorted(members, key=lambda one: json.dumps(keywords.essence(one), sort_keys=True))
    return schema


def _allows_anything(schema: Any) -> bool:
    return keywords.essence(schema) is True and not _is_secret(schema)


def _is_secret(schema: Any) -> bool:
    return isinstance(schema, dict) and SECRET.items() <= schema.items()


def _nodes(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _nodes(item)


def _reached(schema: Any, definitions: dict[str, Any]) -> set[str]:
    found: set[str] = set()
    waiting = [schema]
    while waiting:
        for node in _nodes(waiting.pop()):
            name = str(node.get("$ref")).removeprefix(_DEFINITIONS)
            if name in definitions and name not in found:
                found.add(name)
                waiting.append(definitions[name])
    return found


def secret_keys(document: dict[str, Any]) -> Keys:
    """Where a canonical schema has a secret. An empty key stands for the value as a whole."""
    definitions = document.get("$defs", {})

    own = {name for name, schema in definitions.items() if any(map(_is_secret, _nodes(schema)))}
    holding = own | {name for name, schema in definitions.items() if own & _reached(schema, definitions)}

    def visit(schema: Any, path: Steps, entered: frozenset[str]) -> Iterator[Steps]:
        if not isinstance(schema, dict):
            return
        name = schema.get("$ref", "").removeprefix(_DEFINITIONS)
        # No finite list of keys follows a type into itself, so that branch is hidden whole.
        endless = name in holding and (name in entered or len(entered) >= _RECURSIVE_TYPES)
        if _is_secret(schema) or "propertyNames" in schema or endless:
            yield path
            return
        if name in holding:
            yield from visit(definitions[name], path, entered | {name})
        for keyword in ("allOf", "anyOf", "oneOf"):
            for member in schema.get(keyword, ()):
                yield from visit(member, path, entered)
        any_key = (schema.get("items"), schema.get("additionalProperties"))
        for step, child in (
            *schema.get("properties", {}).items(),
            *enumerate(schema.get("prefixItems", ())),
            *(("*", child) for child in (*any_key, *schema.get("patternProperties", {}).values())),
        ):
            yield from visit(child, (*path, str(step)), entered)

    return frozenset(
        path[0] if len(path) == 1 and path[0].isidentifier() else pointer(path)
        for path in visit(document, (), frozenset())
    )
