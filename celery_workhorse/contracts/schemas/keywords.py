"""The part of JSON Schema that contracts allow: draft 2020-12, self-contained, and linear in time."""

import difflib
import graphlib
import json
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

from celery_workhorse.contracts.errors import ContractDefinitionError
from celery_workhorse.contracts.pointers import Steps, pointer, split_pointer

_DIALECT = "https://json-schema.org/draft/2020-12/schema"

HOLDS_ONE = {
    *("additionalProperties", "contains", "contentSchema", "else", "if", "items", "not", "propertyNames"),
    *("then", "unevaluatedItems", "unevaluatedProperties"),
}
HOLDS_LIST = {"allOf", "anyOf", "oneOf", "prefixItems"}
HOLDS_MAP = {"$defs", "dependentSchemas", "patternProperties", "properties"}
# These apply their subschemas to the value itself, not to a part of it.
IN_PLACE = {"allOf", "anyOf", "dependentSchemas", "else", "if", "not", "oneOf", "then"}
_ANNOTATIONS = {
    *("$comment", "$id", "$schema", "contentEncoding", "contentMediaType", "contentSchema", "default"),
    *("deprecated", "description", "examples", "format", "readOnly", "title", "writeOnly"),
}
ASSERTIONS = {
    *("$anchor", "$ref", "const", "dependentRequired", "enum", "exclusiveMaximum", "exclusiveMinimum"),
    *("maxContains", "maximum", "maxItems", "maxLength", "maxProperties", "minContains", "minimum"),
    *("minItems", "minLength", "minProperties", "multipleOf", "pattern", "required", "type", "uniqueItems"),
}
_KEYWORDS = HOLDS_ONE | HOLDS_LIST | HOLDS_MAP | _ANNOTATIONS | ASSERTIONS
_DYNAMIC = {"$dynamicAnchor", "$dynamicRef", "$recursiveAnchor", "$recursiveRef", "$vocabulary"}
_RENAMED = {"additionalItems": "items", "definitions": "$defs", "dependencies": "dependentRequired"}


def compile_schema(document: Any) -> jsonschema_rs.Draft202012Validator:
    return jsonschema_rs.Draft202012Validator(
        document, validate_formats=False, offline=True, pattern_options=jsonschema_rs.RegexOptions()
    )


def vet(document: Any) -> None:
    """Raise ``ContractDefinitionError``, naming the place, unless the document is within the profile."""
    if isinstance(document, bool):
        return
    schemas = dict(subschemas(document, ()))
    for path, schema in schemas.items():
        if isinstance(schema, dict):
            _vet_keywords(schema, path)
    _vet_against_metaschema(document)
    objects = {path: schema for path, schema in schemas.items() if isinstance(schema, dict)}
    _vet_references(schemas, objects)
    for path, schema in objects.items():
        if "pattern" in schema:
            _vet_pattern(schema["pattern"], (*path, "pattern"))
        for pattern in schema.get("patternProperties", ()):
            _vet_pattern(pattern, (*path, "patternProperties", pattern))


def _refusal(path: Iterable[object], reason: str) -> ContractDefinitionError:
    return ContractDefinitionError(f"at {pointer(path) or 'its root'}: {reason}")


def children(schema: Any) -> Iterator[tuple[Steps, Any]]:
    if not isinstance(schema, dict):
        return
    for keyword, value in schema.items():
        if keyword in HOLDS_ONE:
            yield (keyword,), value
        elif keyword in HOLDS_LIST and isinstance(value, list):
            yield from (((keyword, str(index)), item) for index, item in enumerate(value))
        elif keyword in HOLDS_MAP and isinstance(value, dict):
            yield from (((keyword, name), item) for name, item in value.items())


def subschemas(schema: Any, path: Steps) -> Iterator[tuple[Steps, Any]]:
    yield path, schema
    for step, child in children(schema):
        yield from subschemas(child, path + step)


def _anchors(schemas: dict[Steps, Any]) -> dict[str, Steps]:
    objects = ((path, schema) for path, schema in schemas.items() if isinstance(schema, dict))
    return {schema["$anchor"]: path for path, schema in objects if "$anchor" in schema}


def _target(reference: str, anchors: dict[str, Steps]) -> Steps | None:
    fragment = unquote(reference[1:])
    return split_pointer(fragment) if fragment[:1] in ("", "/") else anchors.get(fragment)


def targets(document: Any) -> dict[str, Any]:
    """The subschema that each ``$ref`` of a vetted document leads to."""
    schemas = dict(subschemas(document, ()))
    anchors = _anchors(schemas)
    references = {schema.get("$ref") for schema in schemas.values() if isinstance(schema, dict)} - {None}
    paths = {str(reference): _target(str(reference), anchors) for reference in references}
    return {reference: schemas[path] for reference, path in paths.items() if path is not None}


def _vet_keywords(schema: dict[str, Any], path: Steps) -> None:
    for keyword, value in schema.items():
        place = (*path, keyword)
        if keyword in _DYNAMIC:
            raise _refusal(place, "dynamic references and vocabularies are not supported. Use $ref.")
        if keyword not in _KEYWORDS:
            close = (
                [_RENAMED[keyword]] if keyword in _RENAMED else difflib.get_close_matches(keyword, _KEYWORDS)
            )
            raise _refusal(place, "unknown keyword." + (f" Did you mean {close[0]!r}?" if close else ""))
        if keyword == "$schema" and value not in (_DIALECT, _DIALECT + "#"):
            raise _refusal(place, f"the only dialect is {_DIALECT}. Write that, or leave $schema out.")
        if keyword == "$id" and path:
            raise _refusal(place, "only the root may have an $id. Use $anchor.")


def _vet_against_metaschema(document: Any) -> None:
    # Imported here because it takes a tenth of a second, which a process without schemas need not pay.
    import jsonschema

    try:
        # Without formats: Python's re is not the judge of patterns.
        jsonschema.Draft202012Validator.check_schema(document, format_checker=jsonschema.FormatChecker(()))
    except jsonschema.SchemaError as error:
        # Where the metaschema has alternatives, as for "type", only their own errors say what is allowed.
        cause = error.context[0] if error.context else error
        raise _refusal(error.absolute_path, f"{cause.message}.") from None
    except RecursionError:
        raise _refusal((), "it is nested too deeply. Move parts of it to $defs.") from None


def _vet_references(schemas: dict[Steps, Any], objects: dict[Steps, dict[str, Any]]) -> None:
    anchors = _anchors(schemas)
    for path, schema in objects.items():
        if "$anchor" in schema and anchors[schema["$anchor"]] != path:
            raise _refusal((*path, "$anchor"), "another subschema has the same anchor.")
    applies: dict[Steps, list[Steps]] = {}
    for path, schema in objects.items():
        applies[path] = [path + step for step, _ in children(schema) if step[0] in IN_PLACE]
        if "$ref" not in schema:
            continue
        reference = schema["$ref"]
        if not reference.startswith("#"):
            raise _refusal(
                (*path, "$ref"), "a reference must stay inside the document, so start it with '#'."
            )
        target = _target(reference, anchors)
        if target is None or target not in schemas:
            raise _refusal((*path, "$ref"), f"{reference!r} leads to no subschema.")
        applies[path].append(target)
    try:
        graphlib.TopologicalSorter(applies).prepare()
    except graphlib.CycleError as error:
        raise _refusal(error.args[1][0], "its references lead back to it without end.") from None


def _vet_pattern(pattern: str, path: Steps) -> None:
    try:
        compile_schema({"pattern": pattern})
    except ValueError:
        raise _refusal(
            path,
            "this is no regular expression that runs in linear time. "
            "Lookahead, lookbehind and backreferences are not supported.",
        ) from None


def essence(schema: Any) -> Any:
    """The schema without what cannot change a verdict: annotations, and the order of unordered lists."""
    if not isinstance(schema, dict):
        return schema
    kept: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in _ANNOTATIONS:
            continue
        if keyword in HOLDS_ONE:
            value = essence(value)
        elif keyword in HOLDS_LIST:
            value = [essence(item) for item in value]
        elif keyword in HOLDS_MAP:
            value = {name: essence(item) for name, item in value.items()}
        elif keyword in ("enum", "required", "type"):
            items = value if isinstance(value, list) else [value]
            value = sorted(items, key=lambda item: json.dumps(item, sort_keys=True))
        kept[keyword] = value
    return kept or True


def same_meaning(first: Any, second: Any) -> bool:
    # As text, because Python holds True equal to 1.
    return json.dumps(essence(first), sort_keys=True) == json.dumps(essence(second), sort_keys=True)
