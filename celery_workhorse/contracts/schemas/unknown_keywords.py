"""Unknown keywords are annotations, except those whose author must have expected them to be enforced."""

import difflib
import functools
import re
from collections.abc import Collection
from typing import Any

import jsonschema_rs

from celery_workhorse.contracts.schemas.drafts import DRAFTS, Draft

SENSITIVE = "x-sensitive"

_STANDARD_RULES = frozenset().union(*(draft.rules for draft in DRAFTS.values())) - {"nullable"}
_FORMATS = frozenset(jsonschema_rs.known_formats(jsonschema_rs.Draft202012))

# Rules of draft 3, of Ajv's extensions, of JSON Type Definition and of other validation libraries.
_FOREIGN_RULES = {
    *("disallow", "divisibleBy", "extends", "allRequired", "anyRequired", "deepProperties", "deepRequired"),
    *("exclusiveRange", "formatExclusiveMaximum", "formatExclusiveMinimum", "formatMaximum", "formatMinimum"),
    *("oneRequired", "patternRequired", "prohibited", "propertyDependencies", "range", "regexp", "$merge"),
    *("$patch", "uniqueItemProperties", "elements", "optionalProperties", "max", "min", "regex"),
}

# High enough that tsType is not taken for type.
_LIKENESS = 0.82


def objection(keyword: str, value: Any, draft: Draft) -> str | None:
    """Why a keyword that the draft does not know cannot be taken as an annotation."""
    if keyword in ("nullable", "x-nullable"):
        cure = 'pass draft="openapi-3.0"' if keyword == "nullable" else 'remove it and add "null" to type'
        return None if value is False else f"{draft} would not allow null here. To allow it, {cure}."
    if keyword in _STANDARD_RULES:
        names = [other.number for other in DRAFTS.values() if keyword in other.rules]
        nearest = min(names, key=lambda number: abs(number - draft.number))
        return (
            f"{draft} does not have this keyword, so it would not be enforced. If the schema is written "
            f"in draft {nearest}, say so in its $schema or pass draft={nearest}."
        )
    if keyword in _FOREIGN_RULES:
        return "other validators have this keyword, but it would not be enforced here."
    meant = _near_miss(keyword, frozenset({SENSITIVE}))
    if meant is None and not keyword.startswith(("x-", "@")):
        meant = _near_miss(keyword, _STANDARD_RULES)
    return meant and f"unknown keyword. Did you mean {meant!r}?"


def format_objection(name: str) -> str | None:
    meant = None if name in _FORMATS else _near_miss(name, _FORMATS)
    return meant and f"the format {name!r} is unknown, so it would not be checked. Did you mean {meant!r}?"


def looks_like_a_schema(value: Any, depth: int = 4) -> bool:
    """Whether it is one, or holds one a few levels down."""
    if not isinstance(value, dict) or not depth:
        return False
    return not _STANDARD_RULES.isdisjoint(value) or any(
        looks_like_a_schema(item, depth - 1) for item in value.values()
    )


@functools.lru_cache(maxsize=4096)
def _near_miss(given: str, names: Collection[str]) -> str | None:
    letters = _letters(given)
    scores = {name: _likeness(letters, _letters(name)) for name in sorted(names)}
    best = max(scores, key=scores.__getitem__)
    return best if scores[best] >= _LIKENESS else None


def _likeness(given: str, name: str) -> float:
    if abs(len(given) - len(name)) > 4:
        return 0
    if sorted(given) == sorted(name) and sum(map(str.__ne__, given, name)) <= 2:
        return 1
    # One letter away from a short keyword is another word: note, id, href.
    if len(name) < 4:
        return 0
    if len(given) == len(name) and sum(map(str.__ne__, given, name)) == 1:
        return 0.9
    return difflib.SequenceMatcher(None, given, name).ratio()


def _letters(name: str) -> str:
    return re.sub(r"[-_$:\s]", "", name.casefold())
