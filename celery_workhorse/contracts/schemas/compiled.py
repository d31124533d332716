"""A bundle that is ready to validate values."""

import functools
import json
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import jsonschema_rs

from celery_workhorse.contracts.pointers import pointer
from celery_workhorse.contracts.schemas import checks, keywords, patterns
from celery_workhorse.contracts.schemas.limits import MAX_BACKTRACKING_STEPS


class Violation(NamedTuple):
    """Made only of what the schema says, because a validator's own message quotes the value."""

    schema_path: str
    reason: str


class _StrictInteger:
    def __init__(self, parent_schema: dict[str, Any], value: Any, schema_path: list[str | int]) -> None:
        pass

    def validate(self, instance: Any) -> None:
        if isinstance(instance, float):
            raise ValueError("not an integer")


# Versions share schemas, and a stored contract is built again at each change of its policy.
@functools.lru_cache(maxsize=4096)
def _compiled(text: str) -> "CompiledSchema":
    return CompiledSchema(json.loads(text))


class CompiledSchema:
    def __init__(self, document: dict[str, Any] | bool) -> None:
        checks.check_bundle(document)
        self.document = document
        self.targets = keywords.targets(document)
        self.allows_anything = keywords.essence(document) is True
        self._backtracks = _backtracks(document)
        if isinstance(document, dict):
            # References are fragments, so the base that an $id would give them has no use.
            document = {keyword: value for keyword, value in document.items() if keyword != "$id"}
        try:
            self._validator = jsonschema_rs.Draft202012Validator(
                document,
                validate_formats=keywords.checks_formats(document),
                offline=True,
                pattern_options=patterns.BACKTRACKING if self._backtracks else patterns.LINEAR,
                keywords={keywords.STRICT_INTEGER: _StrictInteger},
            )
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            path = getattr(error, "instance_path", ())
            raise checks.InvalidBundle(path, f"{str(error).splitlines()[0]}.") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledSchema.of, (self.document,)

    @staticmethod
    def of(document: Any) -> "CompiledSchema":
        """Compiles a bundle once in a process. Raises ``InvalidBundle``."""
        return _compiled(json.dumps(document))

    def violation(self, view: Any) -> Violation | None:
        if self._validator.is_valid(view):
            return None
        try:
            self._validator.validate(view)
        except jsonschema_rs.ValidationError as error:
            return self._describe(error)
        return Violation("", "the schema refuses it")

    def certain_violation(self, view: dict[str, Any], pending: Collection[str]) -> Violation | None:
        """A violation that no value for the ``pending`` keys, which the view lacks, could cure."""
        for error in self._validator.iter_errors({**view, **dict.fromkeys(pending)}):
            steps = [step for step in error.evaluation_path if isinstance(step, str)]
            keyword = next((step for step in steps if step not in ("$ref", "allOf")), None)
            if keyword in ("properties", "patternProperties", "additionalProperties", "required") and not (
                error.instance_path and error.instance_path[0] in pending
            ):
                return self._describe(error)
        return None

    def _describe(self, error: jsonschema_rs.ValidationError) -> Violation:
        path: list[str] = []
        rule: Any = self.document
        # Following the path through the document proves that no step of it came from the value.
        for step in map(str, error.schema_path):
            if isinstance(rule, dict) and step in rule:
                rule = rule[step]
            elif isinstance(rule, list) and step.isdecimal() and int(step) < len(rule):
                rule = rule[int(step)]
            else:
                break
            path.append(step)
        keyword = path[-1] if path else None
        if keyword == keywords.STRICT_INTEGER:
            return Violation(pointer([*path[:-1], "type"]), "it must meet type: integer")
        missing = error.kind.as_dict().get("property") if keyword == "required" else None
        if isinstance(rule, list) and missing is not None and missing in rule:
            reason = f"the key {missing!r} is required"
        elif self._backtracks and _passed_backtracking_limit(error):
            reason = f"a pattern needs more than {MAX_BACKTRACKING_STEPS:,} backtracking steps for it"
        elif keyword in ("additionalProperties", "unevaluatedProperties"):
            reason = "it has a key that the schema does not list"
        elif keyword is None or rule is False:
            reason = "the schema allows no value here"
        elif keyword in ("format", "type") or isinstance(rule, int | float):
            reason = f"it must meet {keyword}: {rule}"
        else:
            reason = f"it must meet {keyword}"
        return Violation(pointer(path), reason)

    def top_level(self) -> list[dict[str, Any]]:
        """The subschemas that the value as a whole must always meet: the root, its $ref and its allOf."""
        return self.applied([self.document], {"allOf"})

    def applied(self, schemas: Iterable[Any], through: Collection[str]) -> list[dict[str, Any]]:
        """The schemas, and those that they apply to the same value through $ref or the given keywords."""
        found: dict[int, dict[str, Any]] = {}
        waiting = list(schemas)
        while waiting:
            schema = waiting.pop()
            if not isinstance(schema, dict) or id(schema) in found:
                continue
            found[id(schema)] = schema
            waiting.extend(reversed([part for step, part in keywords.children(schema) if step[0] in through]))
            if "$ref" in schema:
                waiting.append(self.targets[schema["$ref"]])
        return list(found.values())

    def names_under(self, keyword: str) -> tuple[str, ...]:
        """The top-level keys in ``properties`` or in ``required``, in order."""
        return tuple(dict.fromkeys(name for schema in self.top_level() for name in schema.get(keyword, ())))

    @property
    def invites_other_keys(self) -> bool:
        """Whether it explicitly allows keys beyond its ``properties``."""
        return any(
            "patternProperties" in schema or schema.get("additionalProperties", False) is not False
            for schema in self.top_level()
        )

    @property
    def is_closed(self) -> bool:
        """Whether it refuses every key that it does not list."""
        return any(
            schema.get("additionalProperties") is False and "patternProperties" not in schema
            for schema in self.top_level()
        )

    def forbids_key(self, name: str) -> bool:
        return any(
            schema.get("additionalProperties") is False
            and "patternProperties" not in schema
            and name not in schema.get("properties", ())
            for schema in self.top_level()
        )


def _backtracks(document: Any) -> bool:
    found = checks.patterns_in(keywords.subschemas(document, ()))
    return any(patterns.engine_for(pattern) is patterns.BACKTRACKING for _, pattern in found)


def _passed_backtracking_limit(error: jsonschema_rs.ValidationError) -> bool:
    return isinstance(error.kind, jsonschema_rs.ValidationErrorKind.BacktrackLimitExceeded)
