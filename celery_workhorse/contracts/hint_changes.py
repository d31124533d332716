"""Whether a parameter's type hint still admits every value that its earlier one did."""

import copy
import itertools
import json
from collections.abc import Iterator, Mapping
from inspect import Signature
from typing import Any, NamedTuple

from celery_workhorse.contracts import function_signatures
from celery_workhorse.contracts.hints import OBJECT_FORMATS, Document
from celery_workhorse.contracts.schemas import keywords
from celery_workhorse.contracts.schemas.compiled import CompiledSchema
from celery_workhorse.contracts.schemas.containment import contains
from celery_workhorse.contracts.schemas.examples import examples

_LONGEST_EXAMPLE = 200


class Parameters(NamedTuple):
    """What a task's function takes in one release."""

    signature: Signature
    hints: Mapping[str, Document]


class HintChange(NamedTuple):
    name: str
    # None if it could not be decided whether the new hint admits less.
    narrowing: str | None


def changes(before: Parameters, after: Parameters) -> Iterator[HintChange]:
    """A parameter that has a hint in only one of the two releases is not compared."""
    for old, new in function_signatures.successors(before.signature, after.signature):
        if old not in before.hints or new not in after.hints or before.hints[old] == after.hints[new]:
            continue
        given, allowed = _comparable(before.hints[old], as_sent=True), _comparable(after.hints[new])
        answer = contains(allowed, [given])
        if answer.holds:
            continue
        example = _example(answer.difference, given, allowed)
        if example is None and answer.holds is None:
            yield HintChange(new, None)
        else:
            yield HintChange(new, f"the type hint of {new!r} no longer admits {example or 'all that it did'}")


def _comparable(schema: Document, *, as_sent: bool = False) -> Document:
    schema = copy.deepcopy(schema)
    for _, part in list(keywords.subschemas(schema, ())):
        if not isinstance(part, dict):
            continue
        if part.get("format") in OBJECT_FORMATS:
            part["const"] = {"__type__": part.pop("format")}
            part["type"] = "object"
        elif as_sent and "properties" in part:
            # A caller sent only the fields that the class had, so a new optional one breaks nothing.
            part.setdefault("additionalProperties", False)
    return {**schema, keywords.CHECK_FORMATS: True}


def _example(difference: Any, given: Document, allowed: Document) -> str | None:
    """A value that is made up from the schemas, and so is nobody's data."""
    old, new = CompiledSchema.of(given), CompiledSchema.of(allowed)
    for value in itertools.chain.from_iterable(
        examples(one) for one in (difference, given) if one is not None
    ):
        if old.violation(value) is None and new.violation(value) is not None:
            text = json.dumps(value)
            for name in OBJECT_FORMATS:
                text = text.replace(json.dumps({"__type__": name}), f"<{name}>")
            return text if len(text) < _LONGEST_EXAMPLE else f"{text[:_LONGEST_EXAMPLE]}…"
    return None
