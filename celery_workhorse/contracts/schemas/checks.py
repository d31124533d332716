"""What makes a document a bundle that the validator can run safely."""

import graphlib
from collections.abc import Iterable, Iterator
from typing import Any

import jsonschema_rs

from celery_workhorse.contracts.errors import ContractDefinitionError
from celery_workhorse.contracts.pointers import Steps, pointer
from celery_workhorse.contracts.schemas import keywords, patterns
from celery_workhorse.contracts.schemas.limits import (
    MAX_APPLIED_DEPTH,
    MAX_APPLIED_SUBSCHEMAS,
    MAX_REFERENCE_TARGETS,
    MAX_SUBSCHEMAS,
)

TOO_MANY_SUBSCHEMAS = f"it has more than {MAX_SUBSCHEMAS:,} subschemas. Use a smaller part of it."
TOO_MANY_TARGETS = (
    f"its references lead to more than {MAX_REFERENCE_TARGETS:,} subschemas. Use a smaller part of it."
)

_KNOWN = keywords.STANDARD | keywords.EXTENSIONS


class InvalidBundle(ContractDefinitionError):
    """``path`` is the place in the bundle, from which the bundler finds the place in the user's file."""

    def __init__(self, path: Iterable[object], reason: str) -> None:
        self.path = tuple(map(str, path))
        self.reason = reason
        super().__init__(self.path, reason)

    def __str__(self) -> str:
        return f"at {pointer(self.path) or 'its root'}: {self.reason}"


def check_bundle(document: Any) -> None:
    """Raises ``InvalidBundle``."""
    schemas = dict(keywords.subschemas(document, ()))
    if len(schemas) > MAX_SUBSCHEMAS:
        raise InvalidBundle((), TOO_MANY_SUBSCHEMAS)
    objects = {path: schema for path, schema in schemas.items() if isinstance(schema, dict)}
    for path, schema in objects.items():
        _check_keywords(schema, path)
    if not jsonschema_rs.meta.is_valid(document):
        _explain_metaschema_error(objects, document)
    _check_references(schemas, objects)
    for path, pattern in patterns_in(objects.items()):
        if patterns.engine_for(pattern) is None:
            raise InvalidBundle(
                path, f"{pattern!r} is not a regular expression in JavaScript's syntax, or is too large."
            )


def patterns_in(schemas: Iterable[tuple[Steps, Any]]) -> Iterator[tuple[Steps, str]]:
    for path, schema in schemas:
        if isinstance(schema, dict):
            if "pattern" in schema:
                yield (*path, "pattern"), schema["pattern"]
            for pattern in schema.get("patternProperties", ()):
                yield (*path, "patternProperties", pattern), pattern


def _check_keywords(schema: dict[str, Any], path: Steps) -> None:
    for keyword, value in schema.items():
        other_draft = keyword == "$schema" and value not in (keywords.DIALECT, keywords.DIALECT + "#")
        if keyword not in _KNOWN or other_draft or (keyword == "$id" and path):
            raise InvalidBundle((*path, keyword), "a stored schema cannot have this keyword.")


def _explain_metaschema_error(objects: dict[Steps, dict[str, Any]], document: Any) -> None:
    # Its messages are the clearer ones, but it is slow to import and to run, so it sees one subschema only.
    import jsonschema

    # Children come after their parents, so the last one that is invalid is itself at fault.
    invalid = (item for item in reversed(objects.items()) if not jsonschema_rs.meta.is_valid(item[1]))
    path, schema = next(invalid, ((), document))
    try:
        jsonschema.Draft202012Validator.check_schema(schema, format_checker=jsonschema.FormatChecker(()))
    except jsonschema.SchemaError as error:
        # Where the metaschema has alternatives, as for "type", only their own errors say what is allowed.
        cause = max(error.context, key=lambda one: len(one.absolute_path)) if error.context else error
        raise InvalidBundle((*path, *error.absolute_path), f"{cause.message[-300:]}.") from None
    except RecursionError:
        raise InvalidBundle(path, "it does not follow the rules of its draft.") from None


def _check_references(schemas: dict[Steps, Any], objects: dict[Steps, dict[str, Any]]) -> None:
    anchors: dict[str, Steps] = {}
    for path, schema in objects.items():
        if "$anchor" in schema and anchors.setdefault(schema["$anchor"], path) != path:
            raise InvalidBundle((*path, "$anchor"), "another subschema has the same anchor.")
    targets = keywords.reference_paths(schemas)
    if len(targets) > MAX_REFERENCE_TARGETS:
        raise InvalidBundle((), TOO_MANY_TARGETS)
    applies: dict[Steps, list[Steps]] = {}
    for path, schema in objects.items():
        applies[path] = [path + step for step, _ in keywords.children(schema) if step[0] in keywords.IN_PLACE]
        if "$ref" in schema:
            if schema["$ref"] not in targets:
                raise InvalidBundle((*path, "$ref"), f"{schema['$ref']!r} leads to no subschema.")
            applies[path].append(targets[schema["$ref"]])
    _check_work_per_value(applies)


def _check_work_per_value(applies: dict[Steps, list[Steps]]) -> None:
    """``applies`` gives, for each subschema, the others that it applies to the same value."""
    try:
        order = list(graphlib.TopologicalSorter(applies).static_order())
    except graphlib.CycleError as error:
        raise InvalidBundle(
            error.args[1][0],
            "its references lead back to it without end. Remove one of them, or move it under a keyword "
            "such as properties or items.",
        ) from None
    depth: dict[Steps, int] = {}
    count: dict[Steps, int] = {}
    for path in order:
        parts = applies.get(path, ())
        depth[path] = 1 + max((depth[part] for part in parts), default=0)
        count[path] = 1 + sum(count[part] for part in parts)
        if depth[path] > MAX_APPLIED_DEPTH:
            reason = f"$ref, allOf and the like go more than {MAX_APPLIED_DEPTH} deep. Shorten the chain."
            raise InvalidBundle(path, reason)
        if count[path] > MAX_APPLIED_SUBSCHEMAS:
            reason = f"it applies more than {MAX_APPLIED_SUBSCHEMAS:,} subschemas to one value."
            raise InvalidBundle(path, f"{reason} Remove the references that repeat.")
