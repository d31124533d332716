"""What a version of a contract has changed, in sentences."""

from collections.abc import Iterator
from typing import Any

from celery_workhorse.contracts import stored_contract
from celery_workhorse.contracts.schemas import keywords
from celery_workhorse.contracts.schemas.compiled import CompiledSchema
from celery_workhorse.contracts.stored_contract import Document

# At the top level, these say nothing about the value as a whole.
_BY_KEY = {"properties", "required", "allOf", "$ref", "$defs", "$anchor", keywords.CHECK_FORMATS}


def changes_between(before: Document, after: Document) -> Iterator[str]:
    differing = stored_contract.changes(before, after)
    for kind, noun in (("payload", "argument"), ("result", "result key")):
        if kind in differing:
            schemas = CompiledSchema.of(before[kind]), CompiledSchema.of(after[kind])
            named = list(_key_changes(*schemas, noun))
            yield from named or [f"The {kind}'s schema differs."]
            if named and _differ(*schemas, *map(_rules_for_whole, schemas)):
                yield f"The rules for the {kind} as a whole differ."
        if (limit := f"max_{kind}_bytes") in differing:
            old, new = (f"{one[limit]:,} bytes" if one[limit] else "the default" for one in (before, after))
            yield f"The {kind}'s size limit goes from {old} to {new}."
        marked = [set(one["sensitive"].get(kind, ())) for one in (before, after)]
        if added := sorted(marked[1] - marked[0]):
            yield f"These keys of the {kind} are now sensitive: {', '.join(added)}."
    if "parameters" in differing:
        yield f"The positional parameters are now: {', '.join(after['parameters'] or ['none'])}."


def _key_changes(before: CompiledSchema, after: CompiledSchema, noun: str) -> Iterator[str]:
    old, new = _rules_by_key(before), _rules_by_key(after)
    was_required, required = set(before.names_under("required")), set(after.names_under("required"))
    for name in new:
        need = "required" if name in required else "optional"
        if name not in old:
            yield f"The {noun} {name!r} is new, and {need}."
        elif (name in required) != (name in was_required):
            yield f"The {noun} {name!r} is now {need}."
        if name in old and _differ(before, after, old[name], new[name]):
            yield f"The {noun} {name!r} has another schema."
    yield from (f"The {noun} {name!r} is gone." for name in old if name not in new)


def _rules_by_key(schema: CompiledSchema) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for part in schema.top_level():
        for name, rules in part.get("properties", {}).items():
            found.setdefault(name, []).append(rules)
    return {**found, **{name: [True] for name in schema.names_under("required") if name not in found}}


def _rules_for_whole(schema: CompiledSchema) -> list[Any]:
    parts = ({key: part[key] for key in part.keys() - _BY_KEY} for part in schema.top_level())
    return [part for part in parts if keywords.essence(part) is not True]


def _differ(before: CompiledSchema, after: CompiledSchema, old: list[Any], new: list[Any]) -> bool:
    """Follows references, so that a change behind one counts and a renamed definition does not."""
    return not keywords.same_meaning(before.document, after.document, ({"allOf": old}, {"allOf": new}))
