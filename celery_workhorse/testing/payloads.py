"""Generating payloads from a schema. hypothesis-jsonschema reads draft 7, so this translates to that."""

from typing import Any

from hypothesis import strategies
from hypothesis_jsonschema import from_schema

from celery_workhorse.contracts.resolved_contract import VersionSpec
from celery_workhorse.contracts.schemas import keywords

# Draft 7 has nothing for these. The real validator filters what is generated without them.
_LEFT_OUT = {"$anchor", "$defs", "$ref", "contentSchema", "dependentRequired", "maxContains", "minContains"}
_LEFT_OUT |= {"unevaluatedItems", "unevaluatedProperties"}

# How often a recursive reference is followed. The generator takes none, and each level multiplies the schema.
_RECURSIONS = 2


def payloads(spec: VersionSpec) -> strategies.SearchStrategy[Any]:
    schema = _Draft7(spec.payload.targets).of(spec.payload.document, ())
    formats = {"uuid": strategies.uuids().map(str)}
    generated: strategies.SearchStrategy[Any] = from_schema(
        {"allOf": [{"type": "object"}, schema]}, custom_formats=formats
    )
    if spec.payload.invites_other_keys:
        return generated
    # An open schema allows any key, but no caller could have passed one that the function did not take.
    named = _names(schema) | {name.removeprefix("*") for name in spec.parameters or ()}
    return generated.map(lambda payload: {key: payload[key] for key in payload if key in named})


def _names(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    parts = [part for keyword in ("allOf", "anyOf", "oneOf") for part in schema.get(keyword, ())]
    parts += [schema.get(keyword) for keyword in ("if", "then", "else")]
    return {*schema.get("properties", ()), *schema.get("required", ())}.union(*map(_names, parts))


class _Draft7:
    def __init__(self, targets: dict[str, Any]) -> None:
        self._targets = targets

    def of(self, schema: Any, followed: tuple[str, ...], *, whole: bool = True) -> Any:
        """``whole``: no other subschema describes the keys of the same value."""
        if not isinstance(schema, dict):
            return schema
        new = {}
        applied = schema.keys() & (keywords.IN_PLACE | {"$ref"})
        delegates = whole and "properties" not in schema and applied in ({"anyOf"}, {"$ref"})
        for keyword, value in schema.items():
            if keyword in _LEFT_OUT:
                continue
            alone = delegates or keyword not in keywords.IN_PLACE
            if keyword in keywords.ASSERTIONS or keyword == "format":
                new[keyword] = value
            elif keyword in keywords.HOLDS_ONE:
                new[keyword] = self.of(value, followed, whole=alone)
            elif keyword in keywords.HOLDS_LIST:
                new[keyword] = [self.of(item, followed, whole=alone) for item in value]
            elif keyword in keywords.HOLDS_MAP:
                new[keyword] = {name: self.of(item, followed, whole=alone) for name, item in value.items()}
        if whole and not applied and "properties" in new and "patternProperties" not in new:
            # Keys that nothing describes take most of the generator's time, and tell nothing.
            new["properties"] = {**dict.fromkeys(new.get("required", ()), True), **new["properties"]}
            new.setdefault("additionalProperties", False)
        if "prefixItems" in new:
            new["additionalItems"], new["items"] = new.get("items", True), new.pop("prefixItems")
        if dependencies := {**schema.get("dependentRequired", {}), **new.pop("dependentSchemas", {})}:
            new["dependencies"] = dependencies
        if reference := schema.get("$ref"):
            if followed.count(reference) >= _RECURSIONS:
                return False
            target = self.of(self._targets[reference], (*followed, reference), whole=delegates)
            return {"allOf": [target, new]} if new else target
        return new
