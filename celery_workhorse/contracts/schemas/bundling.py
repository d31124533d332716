"""Translating a schema of any draft, and all that it refers to, into one bundle of draft 2020-12.

Each reference's target becomes an entry of the root's ``$defs``. Nothing in a bundle depends on where the
files were, and what no reference reaches is left out.
"""

import collections
import contextlib
import json
import re
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import Any

from celery_workhorse.contracts.errors import ContractDefinitionError
from celery_workhorse.contracts.json_values import NotJSON, TooLarge, json_view
from celery_workhorse.contracts.schemas import checks, keywords, patterns, unknown_keywords
from celery_workhorse.contracts.schemas.documents import RECURSIVE_ANCHOR, Place, describe
from celery_workhorse.contracts.schemas.drafts import Draft
from celery_workhorse.contracts.schemas.limits import MAX_BYTES, MAX_REFERENCE_TARGETS, MAX_SUBSCHEMAS
from celery_workhorse.contracts.schemas.references import Resolver
from celery_workhorse.contracts.schemas.unknown_keywords import SENSITIVE

# For each dynamic anchor, the outermost subschema that has it on the way from the root to here.
_DynamicScope = frozenset[tuple[str, Place]]

# The annotations that are kept, each if its value has this type.
_ANNOTATIONS: dict[str, type] = {
    **dict.fromkeys(
        ("$comment", "contentEncoding", "contentMediaType", "description", "format", "title"), str
    ),
    **dict.fromkeys(("deprecated", "readOnly", "writeOnly"), bool),
    "default": object,
    "examples": list,
}
_STRUCTURE = {
    *("$anchor", "$defs", "$dynamicAnchor", "$id", "$recursiveAnchor", "$schema", "$vocabulary"),
    *("contentSchema", "definitions", "id"),
}
_EXCLUSIVE = {"exclusiveMaximum": "maximum", "exclusiveMinimum": "minimum"}
_TOO_LARGE = f"with all that it refers to, it is larger than {MAX_BYTES >> 20} MiB. Use a smaller part of it."


class Bundle:
    def __init__(self, resolver: Resolver, root: Place, ignore: Collection[str], formats: bool) -> None:
        self._resolver = resolver
        self._root = root
        self._ignore = ignore
        self._formats = formats
        # By the id() of a subschema of the bundle.
        self._origins: dict[int, Place] = {}
        self.sensitive: set[int] = set()
        self._references = {(root, _entered(frozenset(), root)): "#"}
        self._waiting: collections.deque[tuple[str, Place, _DynamicScope]] = collections.deque()
        self._names: collections.Counter[str] = collections.Counter()
        self._objections: dict[str, tuple[Place, str]] = {}
        self._subschemas = self._bytes = 0
        self.document = self._build()

    def _build(self) -> Any:
        document = self._translate(self._root, self._root.contents, _entered(frozenset(), self._root))
        definitions = {}
        while self._waiting:
            name, place, scope = self._waiting.popleft()
            definitions[name] = self._translate(place, place.contents, scope)
        self._object_to_a_wrapper(document)
        self._raise_objections()
        if self._formats and isinstance(document, dict):
            document[keywords.CHECK_FORMATS] = True
        if definitions:
            document["$defs"] = definitions
        return document

    def locate(self, error: checks.InvalidBundle) -> ContractDefinitionError:
        """The same error, with its place in the user's file."""
        place, part = self._root, self.document
        for step in error.path:
            try:
                part = part[int(step) if isinstance(part, list) else step]
            except (LookupError, TypeError, ValueError):
                break
            place = self._origins.get(id(part)) or place.below(step)
        return place.refusal(error.reason)

    def _translate(self, place: Place, schema: Any, scope: _DynamicScope) -> Any:
        self._subschemas += 1
        if self._subschemas > MAX_SUBSCHEMAS:
            raise self._root.refusal(checks.TOO_MANY_SUBSCHEMAS)
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise place.refusal(f"a schema must be an object, true or false, not {_shown(schema)}.")
        if place.steps in place.document.resources:
            scope = _entered(scope, place)
        draft = place.resource.draft
        self._check_draft(place, schema, draft)
        new: dict[str, Any] = {}
        self._origins[id(new)] = place
        # Up to draft 7, the rules beside a $ref do not apply.
        only_reference = "$ref" in schema and draft.number <= 7
        for keyword, value in schema.items():
            if keyword not in draft.rules:
                self._annotate(new, place.below(keyword), value, draft, only_reference)
            elif keyword == "$ref" or not only_reference:
                self._add_rule(new, place, keyword, schema, scope)
            elif SENSITIVE not in self._ignore and _has_mark({keyword: value}):
                raise place.below(keyword).refusal(
                    f"{draft} ignores the rules beside a $ref, so the {SENSITIVE} in here would hide "
                    "nothing. Move the $ref into an allOf."
                )
        for keyword in ("$dynamicRef", "$recursiveRef"):
            if keyword in new:
                _add_reference(new, new.pop(keyword))
        if draft.number == 4 and not only_reference:
            _adjust_draft_4(new)
        return new

    def _add_rule(
        self, new: dict[str, Any], place: Place, keyword: str, schema: dict[str, Any], scope: _DynamicScope
    ) -> None:
        value, at = schema[keyword], place.below(keyword)

        def translated(*steps: str, part: Any) -> Any:
            return self._translate(at.below(*steps), part, scope)

        if keyword in ("$ref", "$dynamicRef", "$recursiveRef"):
            new[keyword] = self._refer(self._target(place, keyword, value, scope), scope)
        elif keyword == "additionalItems":
            if isinstance(schema.get("items"), list):
                new["items"] = translated(part=value)
        elif isinstance(value, list) and (keyword == "items" or keyword in keywords.HOLDS_LIST):
            if value or keyword != "items":
                parts = [translated(str(index), part=part) for index, part in enumerate(value)]
                new["prefixItems" if keyword == "items" else keyword] = parts
        elif keyword in keywords.HOLDS_ONE:
            new[keyword] = translated(part=value)
        elif keyword == "dependencies":
            if not isinstance(value, dict):
                raise at.refusal(f"it must be an object, not {_shown(value)}.")
            for name, part in value.items():
                if isinstance(part, list):
                    new.setdefault("dependentRequired", {})[name] = self._copy(at.below(name), part)
                else:
                    new.setdefault("dependentSchemas", {})[name] = translated(name, part=part)
        elif keyword in keywords.HOLDS_MAP and isinstance(value, dict):
            parts_by_name = {
                self._copy(at, name): translated(name, part=part) for name, part in value.items()
            }
            if keyword == "patternProperties":
                parts_by_name = {patterns.respelled(name): part for name, part in parts_by_name.items()}
            new[keyword] = parts_by_name
        elif keyword == "pattern" and isinstance(value, str):
            new[keyword] = patterns.respelled(self._copy(at, value))
        elif keyword == "required" and isinstance(value, bool):
            raise at.refusal("it must be a list of names, in the schema of the object that has those keys.")
        elif keyword == "type" and None in (value if isinstance(value, list) else [value]):
            raise at.refusal('the type of null is the string "null". Put it in quotes.')
        elif keyword in ("required", "type") and isinstance(value, list) and {*map(type, value)} == {str}:
            new[keyword] = self._copy(at, list(dict.fromkeys(value)))
        else:
            new[keyword] = self._copy(at, value)

    def _annotate(self, new: dict[str, Any], at: Place, value: Any, draft: Draft, unused: bool) -> None:
        """``unused``: the draft would not apply a rule in this place either."""
        keyword = at.steps[-1]
        if keyword == "format" and isinstance(value, str):
            if unused:
                return
            if self._formats and (reason := unknown_keywords.format_objection(value)):
                self._object(value, at, reason)
        if keyword in _ANNOTATIONS:
            # One that JSON cannot hold, such as a default of infinity, is left out.
            if isinstance(value, _ANNOTATIONS[keyword]):
                with contextlib.suppress(NotJSON):
                    new[keyword] = self._counted(value)
        elif keyword == SENSITIVE:
            if not isinstance(value, bool):
                self._object(keyword, at, "it must be true or false.")
            elif value and keyword not in self._ignore:
                self.sensitive.add(id(new))
        elif keyword not in _STRUCTURE and (reason := unknown_keywords.objection(keyword, value, draft)):
            self._object(keyword, at, reason)

    def _copy(self, at: Place, value: Any) -> Any:
        try:
            return self._counted(value)
        except NotJSON as error:
            raise at.refusal(f"{error}, which JSON does not allow.") from None

    def _counted(self, value: Any) -> Any:
        try:
            copy, size = json_view(value, MAX_BYTES - self._bytes)
        except TooLarge:
            raise self._root.refusal(_TOO_LARGE) from None
        self._bytes += size
        return copy

    def _target(self, place: Place, keyword: str, reference: Any, scope: _DynamicScope) -> Place:
        target = self._resolver.resolve(place, keyword, reference)
        anchor = {"$dynamicRef": reference.partition("#")[2], "$recursiveRef": RECURSIVE_ANCHOR}.get(keyword)
        if anchor is not None and target.resource.dynamic_anchors.get(anchor) == target.steps:
            return dict(scope).get(anchor, target)
        return target

    def _refer(self, target: Place, scope: _DynamicScope) -> str:
        """A target is written out once for each scope, which makes its dynamic references plain ones."""
        key = (target, _entered(scope, target))
        if key not in self._references:
            if len(self._references) > MAX_REFERENCE_TARGETS:
                raise self._root.refusal(checks.TOO_MANY_TARGETS)
            name = self._name(target)
            self._references[key] = f"#/$defs/{name}"
            self._waiting.append((name, *key))
        return self._references[key]

    def _name(self, target: Place) -> str:
        """Users see it in an error's schema path: ``Address``, or ``common.Address`` from another file."""
        file = PurePosixPath(target.document.path or "metaschema").stem
        parts = target.steps[-1:] if target.document is self._root.document else (file, *target.steps[-1:])
        name = re.sub(r"[^A-Za-z0-9_.-]+", "_", ".".join(parts))[:100] or "root"
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}:{self._names[name]}"

    def _check_draft(self, place: Place, schema: dict[str, Any], draft: Draft) -> None:
        """Refuses the spellings of another draft, under which the schema would mean something else."""
        for keyword in _EXCLUSIVE:
            if keyword in schema and isinstance(schema[keyword], bool) != (draft.number == 4):
                raise _other_draft(place.below(keyword), draft, 7 if draft.number == 4 else 4)
        if draft.number != 2020:
            return
        if isinstance(schema.get("items"), list):
            raise _other_draft(place.below("items"), draft, 7)
        if self._resolver.names_a_draft or "$schema" in place.document.contents:
            return
        for keyword, kind, older in (("id", str, 4), ("definitions", dict, 7)):
            if isinstance(schema.get(keyword), kind) and keyword not in self._ignore:
                raise place.below(keyword).refusal(
                    "this is an older draft's keyword, and the schema does not say which draft it follows. "
                    f"Add a $schema, or pass one as in Schema(..., draft={older})."
                )

    def _object_to_a_wrapper(self, document: Any) -> None:
        """A root with no rule of its own allows anything, which is a mistake if it holds schemas."""
        if not isinstance(document, dict) or document.keys() - _ANNOTATIONS.keys():
            return
        harmless = {*_ANNOTATIONS, *_STRUCTURE, *self._root.resource.draft.rules, "example"}
        for keyword, value in self._root.contents.items():
            known = keyword in harmless or keyword.startswith("x-")
            if not known and unknown_keywords.looks_like_a_schema(value):
                reason = (
                    "this is no keyword, and the schema around it has no rule, so it would allow anything. "
                    'If this names a key, put it under "properties". If it holds the schema, add a '
                    "#/pointer to the path."
                )
                self._object(keyword, self._root.below(keyword), reason)

    def _object(self, name: str, at: Place, reason: str) -> None:
        if name not in self._ignore:
            self._objections.setdefault(name, (at, reason))

    def _raise_objections(self) -> None:
        """All at once, so that the cure in the message is the whole cure."""
        if not self._objections:
            return
        (first, reason), *others = self._objections.values()
        more = "".join(f" Also {describe(at.document.path, at.steps)}: {why}" for at, why in others[:5])
        names = json.dumps([*self._ignore, *self._objections], ensure_ascii=False)
        subject = "them as annotations" if others else "it as an annotation"
        raise first.refusal(f"{reason}{more} To take {subject}, use Schema(..., ignore={names}).")


def _entered(scope: _DynamicScope, place: Place) -> _DynamicScope:
    anchors = place.resource.dynamic_anchors
    if not anchors:
        return scope
    own = {name: Place(place.document, steps) for name, steps in anchors.items()}
    return frozenset({**own, **dict(scope)}.items())


def _has_mark(schema: dict[str, Any]) -> bool:
    parts = (part for _, part in keywords.subschemas(schema, ()))
    return any(isinstance(part, dict) and part.get(SENSITIVE) is True for part in parts)


def _add_reference(schema: dict[str, Any], reference: str) -> None:
    if "$ref" not in schema:
        schema["$ref"] = reference
    elif isinstance(schema.setdefault("allOf", []), list):
        schema["allOf"].append({"$ref": reference})


def _adjust_draft_4(schema: dict[str, Any]) -> None:
    for flag, bound in _EXCLUSIVE.items():
        if schema.pop(flag, False) and bound in schema:
            schema[flag] = schema.pop(bound)
    types = schema.get("type", [])
    types = types if isinstance(types, list) else [types]
    if schema.pop("nullable", False) is True and types and "null" not in types:
        schema["type"] = [*types, "null"]
    if "integer" in types and "number" not in types:
        schema[keywords.STRICT_INTEGER] = True


def _other_draft(at: Place, draft: Draft, other: int) -> ContractDefinitionError:
    return at.refusal(
        f"{draft} does not allow this value, but draft {other} does. If the schema is written in that one, "
        f"say so in its $schema or use Schema(..., draft={other})."
    )


def _shown(value: Any) -> str:
    return "a list" if isinstance(value, list) else repr(value)[:80]
