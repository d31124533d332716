"""Generating payloads from a schema. hypothesis-jsonschema reads draft 7, so this translates to that."""

import contextlib
import re
from typing import Any

import hypothesis
from hypothesis import strategies
from hypothesis_jsonschema import from_schema

from celery_workhorse.contracts.json_values import MAX_DEPTH
from celery_workhorse.contracts.resolved_contract import VersionSpec
from celery_workhorse.contracts.schemas import keywords
from celery_workhorse.contracts.schemas.compiled import CompiledSchema

# Draft 7 has nothing for these. The real validator filters what is generated without them.
_LEFT_OUT = {"$anchor", "$defs", "$ref", "contentSchema", "dependentRequired", "maxContains", "minContains"}
_LEFT_OUT |= {"unevaluatedItems", "unevaluatedProperties"}

# How often a recursive reference is followed. The generator takes none, and each level multiplies the schema.
_RECURSIONS = 2

# Written out, definitions that refer to each other multiply, and the generator slows with their number.
_MAX_SUBSCHEMAS = 300


def payloads(spec: VersionSpec) -> strategies.SearchStrategy[Any]:
    generated = objects(spec.payload)
    if spec.payload.invites_other_keys:
        return generated
    # An open schema allows any key, but no caller could have passed one that the function did not take.
    named = spec.names
    return generated.map(lambda payload: {key: payload[key] for key in payload if key in named})


def objects(schema: CompiledSchema) -> strategies.SearchStrategy[Any]:
    """Not all of them meet the schema, so the caller must validate them."""
    formats = {"uuid": strategies.uuids().map(str)}
    generated: strategies.SearchStrategy[Any] = from_schema(
        {"allOf": [{"type": "object"}, _written_out(schema)]}, custom_formats=formats
    )
    return generated


def settings(examples: int) -> hypothesis.settings:
    """For a search that generates the same payloads on every run, and keeps no files."""
    return hypothesis.settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )


class _TooLarge(Exception):
    pass


def _written_out(schema: CompiledSchema) -> Any:
    """The schema in draft 7 with no references, leaving out as few of its optional parts as must be."""
    for depth in (MAX_DEPTH, 6, 4, 3, 2, 1, 0):
        with contextlib.suppress(_TooLarge, RecursionError):
            return _Draft7(schema.targets).of(schema.document, (), depth)
    return False


def _for_python(pattern: str) -> str | None:
    """The generator reads patterns with the re module. None if that cannot read this one."""
    pattern = re.sub(r"\(\?<(?=\w)", "(?P<", pattern)
    try:
        re.compile(pattern)
    except re.error:
        return None
    return pattern


class _Draft7:
    def __init__(self, targets: dict[str, Any]) -> None:
        self._targets = targets
        self._count = 0

    def of(self, schema: Any, followed: tuple[str, ...], depth: int, *, whole: bool = True) -> Any:
        """``depth``: how many optional keys and items may still lie inside each other.

        ``whole``: no other subschema describes the keys of the same value.
        """
        if depth < 0:
            return False
        if not isinstance(schema, dict):
            return schema
        self._count += 1
        if self._count > _MAX_SUBSCHEMAS:
            raise _TooLarge
        new: dict[str, Any] = {}
        applied = schema.keys() & (keywords.IN_PLACE | {"$ref"})
        delegates = whole and "properties" not in schema and applied in ({"anyOf"}, {"$ref"})

        def part(keyword: str, item: Any, name: str = "") -> Any:
            inner = depth - _is_optional(schema, keyword, name)
            return self.of(item, followed, inner, whole=delegates or keyword not in keywords.IN_PLACE)

        for keyword, value in schema.items():
            if keyword in _LEFT_OUT:
                continue
            if keyword == "pattern":
                new[keyword] = _for_python(value) or ""
            elif keyword == "patternProperties":
                readable = ((_for_python(pattern), item) for pattern, item in value.items())
                new[keyword] = {text: part(keyword, item) for text, item in readable if text is not None}
            elif keyword in keywords.ASSERTIONS or keyword == "format":
                new[keyword] = value
            elif keyword in keywords.HOLDS_ONE:
                new[keyword] = part(keyword, value)
            elif keyword in keywords.HOLDS_LIST:
                new[keyword] = [part(keyword, item) for item in value]
            elif keyword in keywords.HOLDS_MAP:
                new[keyword] = {name: part(keyword, item, name) for name, item in value.items()}
        if whole and not applied and "properties" in new and "patternProperties" not in new:
            # Keys that nothing describes take most of the generator's time, and tell nothing.
            new["properties"] = {**dict.fromkeys(new.get("required", ()), True), **new["properties"]}
            new.setdefault("additionalProperties", False)
        if "oneOf" in new and "anyOf" not in new:
            # The generator would merge each member with the negation of all the others.
            new["anyOf"] = new.pop("oneOf")
        if "prefixItems" in new:
            new["additionalItems"], new["items"] = new.get("items", True), new.pop("prefixItems")
        if dependencies := {**schema.get("dependentRequired", {}), **new.pop("dependentSchemas", {})}:
            new["dependencies"] = dependencies
        if reference := schema.get("$ref"):
            if followed.count(reference) >= _RECURSIONS:
                return False
            target = self.of(self._targets[reference], (*followed, reference), depth, whole=delegates)
            return {"allOf": [target, new]} if new else target
        return new


def _is_optional(schema: dict[str, Any], keyword: str, name: str) -> bool:
    """Whether a value can do without the part that this keyword describes."""
    if keyword == "properties":
        return name not in schema.get("required", ())
    if keyword == "items":
        return not schema.get("minItems")
    return keyword in ("additionalProperties", "patternProperties") and not schema.get("minProperties")
