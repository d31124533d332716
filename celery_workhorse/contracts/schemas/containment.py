"""Whether one bundle allows every value that others allow, by the set operations of jsonschema-rs."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jsonschema_rs

from celery_workhorse.contracts.schemas import keywords, patterns


class Containment(NamedTuple):
    # None if it could not be decided.
    holds: bool | None
    # A bundle for the values that are not allowed, if it could be worked out.
    difference: Any = None


def contains(outer: Any, inner: Sequence[Any]) -> Containment:
    """Whether ``outer`` allows each value that all of ``inner`` allow."""
    if any(keywords.same_meaning(outer, document) for document in inner):
        return Containment(True)
    try:
        allowed = _canonical(outer)
        given = functools.reduce(jsonschema_rs.CanonicalSchema.intersect, map(_canonical, inner))
        answer = allowed.covers(given)
    except (jsonschema_rs.canonical.CanonicalizationError, ValueError):
        return Containment(None)
    answers = jsonschema_rs.canonical.Containment
    holds = True if answer == answers.YES else False if answer == answers.NO else None
    # The library does not know that draft 4 refuses 1.0 as an integer. It sees a wider schema, which is
    # harmless only in ``inner``, and only where nothing negates it.
    if _uses(outer, keywords.STRICT_INTEGER) or any(
        _uses(document, keywords.STRICT_INTEGER) and (not holds or _uses(document, *_NEGATING))
        for document in inner
    ):
        holds = None
    if holds:
        return Containment(True)
    try:
        return Containment(holds, given.subtract(allowed).to_json_schema())
    except jsonschema_rs.canonical.CanonicalizationError:
        return Containment(holds)


_NEGATING = ("not", "oneOf", "if", "maxContains")


def _uses(document: Any, *wanted: str) -> bool:
    parts = (part for _, part in keywords.subschemas(document, ()) if isinstance(part, dict))
    return any(keyword in part for part in parts for keyword in wanted)


def _canonical(document: Any) -> jsonschema_rs.CanonicalSchema:
    """The operands must agree on whether ``format`` is a rule, so it is removed where it is none."""
    document, checks_formats = copy.deepcopy(document), keywords.checks_formats(document)
    for _, part in keywords.subschemas(document, ()):
        if isinstance(part, dict):
            part.pop("$id", None)
            part.pop("$schema", None)
            if not checks_formats:
                part.pop("format", None)
    return jsonschema_rs.canonicalize(
        document,
        draft=jsonschema_rs.Draft202012,
        validate_formats=True,
        pattern_options=patterns.BACKTRACKING,
        offline=True,
    )
