"""The other places where a sensitive value can be: under another spelling of its field, or inside text.

These keys are added to the task's, and not to a version's, so the stored versions do not depend on them.
"""

from collections.abc import Iterator
from typing import Any

from celery_workhorse.contracts.instances import paths_of
from celery_workhorse.contracts.model_layout import Layout, Location, Part, reachable
from celery_workhorse.contracts.pointers import Steps, pointer
from celery_workhorse.contracts.sensitive import Keys, covers

# Each level of aliases can double the spellings, and the keys travel in a header of every message.
# Past these numbers, keys are shortened, which hides more.
_MAX_KEYS = 200
_MAX_PLACES = 20_000


def as_keys(paths: set[Steps], marked: Keys) -> Keys:
    """The paths that the marked keys do not hide yet."""
    paths = {path for path in paths if path and not covers(marked, path)}
    while len(paths) > _MAX_KEYS and (longest := max(map(len, paths))) > 1:
        paths = {path[: longest - 1] for path in paths}
    return frozenset(
        path[0] if len(path) == 1 and path[0].isidentifier() else pointer(path) for path in paths
    )


def secret_places(layout: Layout, marked: Keys) -> set[Steps]:
    """Where a payload of this layout can hold a secret type. JSON text that holds one counts as a whole."""
    holding = _holding_secrets(layout)
    found: set[Steps] = set()
    level: list[tuple[Steps, Part, frozenset[Part]]] = [((), part, frozenset()) for part in layout]
    while level and len(level) <= _MAX_PLACES:
        deeper = []
        for path, part, entered in level:
            if part not in holding or covers(marked, path):
                continue
            if part.kind in ("secret", "json") or part in entered:
                found.add(path)
                continue
            for spellings, child in _children(part):
                inner = [one for one in child if one in holding]
                deeper += [((*path, *steps), one, entered | {part}) for steps in spellings for one in inner]
        level = deeper
    return found | {path for path, _, _ in level}


def _holding_secrets(layout: Layout) -> set[Part]:
    parents: dict[Part, list[Part]] = {}
    waiting = []
    for part in reachable(layout):
        if part.kind == "secret":
            waiting.append(part)
        for child in part.children:
            for inner in child:
                parents.setdefault(inner, []).append(part)
    holding = set(waiting)
    while waiting:
        new = set(parents.get(waiting.pop(), ())) - holding
        holding |= new
        waiting.extend(new)
    return holding


def _children(part: Part) -> Iterator[tuple[set[Steps], Layout]]:
    if part.kind == "record":
        for field in part.fields:
            yield set(map(_steps, field.spellings)), field.layout
    elif part.kind in ("sequence", "mapping"):
        by_position = part.schema["type"].endswith("tuple") and "variadic_item_index" not in part.schema
        for index, child in enumerate(part.children):
            yield {(str(index) if by_position else "*",)}, child


def _steps(location: Location) -> Steps:
    # A pointer cannot count from the end of a list.
    return tuple("*" if isinstance(step, int) and step < 0 else str(step) for step in location)


def other_spellings(path: Steps, layout: Layout) -> set[Steps]:
    """The path under each key that its fields are written with or read from, up to any JSON text."""
    found: set[Steps] = set()
    for part in layout if path else ():
        if part.kind == "json":
            return {()}
        for spellings, child in _children(part):
            for matched in spellings:
                pairs = zip(matched, path, strict=False)
                if all(mine == given or "*" in (mine, given) for mine, given in pairs):
                    heads = spellings if part.kind == "record" else {path[:1]}
                    tails = other_spellings(path[len(matched) :], child)
                    found |= {(*head, *tail) for head in heads for tail in tails}
    return found or {path}


def text_places(schema: Any, keys: Keys) -> set[Steps]:
    """The strings that pointers lead into, where the ``CompiledSchema`` allows no object or array."""
    found = set()
    for path in paths_of(keys):
        here = [schema.document]
        for length, step in enumerate(path[:-1], 1):
            here = [
                inner
                for outer in schema.applied(here, {"allOf", "anyOf", "oneOf"})
                for inner in [
                    outer.get("properties", {}).get(step),
                    outer.get("items") if step == "*" else None,
                ]
                if isinstance(inner, dict)
            ]
            stated = [one.get("type", ()) for one in schema.applied(here, {"allOf", "anyOf", "oneOf"})]
            types = {name for one in stated for name in ([one] if isinstance(one, str) else one)}
            if "string" in types and types.isdisjoint({"object", "array"}):
                found.add(path[:length])
    return found
