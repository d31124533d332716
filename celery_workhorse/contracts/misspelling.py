"""Sensitive keys that were meant for another place. Such a key hides nothing, and nothing would say so.

A key that resembles no name is left alone: it may be for an open schema, or from a list that tasks share.
"""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from celery_workhorse.contracts.definition import Contract
from celery_workhorse.contracts.errors import ContractDefinitionError, Kind, VersionName
from celery_workhorse.contracts.pointers import Steps, pointer, split_pointer
from celery_workhorse.contracts.schemas import keywords
from celery_workhorse.contracts.schemas.compiled import CompiledSchema
from celery_workhorse.contracts.sensitive import Keys, as_pointer

# Met by one wrong, missing or swapped letter in a name of five.
_LIKENESS = 0.8


def check_keys(
    task: str, contract: Contract, kind: Kind, names: Mapping[VersionName, set[str]], marked: Keys
) -> None:
    """``names`` has the top-level keys of each version's payload or result."""
    known = set().union(*names.values())
    for version in contract.versions:
        for key in sorted(getattr(version.listed, kind)):
            if cure := advice(key, getattr(version, kind), names[version.name], known, marked):
                raise ContractDefinitionError(
                    f"Version {version.name} of {task} has {key!r} in sensitive_{kind}_keys, "
                    f"which hides nothing. {cure}"
                )


def top_names(schema: CompiledSchema) -> set[str]:
    return _names(schema.applied([schema.document], keywords.IN_PLACE))


def advice(
    key: str, schema: CompiledSchema, names: Collection[str], known: Collection[str], marked: Keys
) -> str:
    """What to write instead, if anything. ``names``: the version's top-level keys; ``known``: any one's."""
    hidden = {split_pointer(as_pointer(other)) for other in marked}
    path = split_pointer(as_pointer(key))
    every = _names(part for _, part in keywords.subschemas(schema.document, ()))
    meant = None
    if path[0] == "*" or path[0] in known:
        meant = _corrected(path, schema)
    elif (steps := re.split("[./]", path[0]))[0] in names:
        meant = (*steps, *path[1:])
    elif len(path) == 1 and path[0] in every and not any(other[-1] == path[0] for other in hidden - {path}):
        return (
            f"That key is not at the top level, so write its JSON Pointer, as in '/outer{as_pointer(key)}'."
        )
    elif name := _resembled(path[0], names):
        meant = (name, *path[1:])
    if meant is None or any(meant[:length] in hidden for length in range(1, len(meant) + 1)):
        return ""
    return f"Did you mean {meant[0] if len(meant) == 1 else pointer(meant)!r}?"


def _corrected(path: Steps, schema: CompiledSchema) -> Steps:
    """Each step after the first as the schema spells it at that place."""
    steps: list[str] = []
    here: list[Any] = [schema.document]
    for given in path:
        here = schema.applied(here, keywords.IN_PLACE)
        names = _names(here)
        step = given if not steps or given in names else _resembled(given, names) or given
        steps.append(step)
        here = [
            part
            for outer in here
            for (keyword, *name), part in keywords.children(outer)
            if keyword in ("items", "additionalProperties")
            or (keyword in ("properties", "prefixItems") and step in (*name, "*"))
        ]
    return tuple(steps)


def _names(schemas: Iterable[Any]) -> set[str]:
    objects = (schema for schema in schemas if isinstance(schema, dict))
    return {
        name
        for schema in objects
        for keyword in ("properties", "required")
        for name in schema.get(keyword, ())
    }


def _resembled(given: str, names: Collection[str]) -> str | None:
    # A longer name, such as token_id beside token, is another thing.
    alike = {
        _letters(name): name for name in sorted(names) if abs(len(_letters(name)) - len(_letters(given))) < 2
    }
    close = difflib.get_close_matches(_letters(given), alike, 1, _LIKENESS)
    return alike[close[0]] if close else None


def _letters(name: str) -> str:
    return re.sub("[-_ ]", "", name.casefold())
