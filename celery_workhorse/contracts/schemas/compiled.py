"""A vetted schema, and its verdicts."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import jsonschema_rs

from celery_workhorse.contracts.errors import ContractDefinitionError
from celery_workhorse.contracts.json_values import NotJSON, TooLarge, json_view
from celery_workhorse.contracts.pointers import pointer
from celery_workhorse.contracts.schemas import keywords


class Violation(NamedTuple):
    """Made only of what the schema says: a validator's own message quotes the value."""

    schema_path: str
    reason: str


class CompiledSchema:
    def __init__(self, document: dict[str, Any] | bool) -> None:
        keywords.vet(document)
        self.document = document
        self.targets = keywords.targets(document)
        self.allows_anything = keywords.essence(document) is True
        if isinstance(document, dict):
            # References are fragments, so the base that an $id would give them has no use.
            document = {keyword: value for keyword, value in document.items() if keyword != "$id"}
        try:
            self._validator = keywords.compile_schema(document)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            place = pointer(getattr(error, "instance_path", ())) or "its root"
            raise ContractDefinitionError(f"at {place}: {str(error).splitlines()[0]}.") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledSchema, (self.document,)

    @classmethod
    def of(cls, source: object) -> "CompiledSchema":
        """From a document that nothing has checked yet."""
        if not isinstance(source, Mapping | bool):
            raise ContractDefinitionError(
                f"at its root: it must be a dict, a type or a file's path, not {type(source).__name__}."
            )
        try:
            document, _ = json_view(source)
        except NotJSON as error:
            raise ContractDefinitionError(f"as JSON: {error}.") from None
        except TooLarge:
            raise ContractDefinitionError("as JSON: it is too large.") from None
        return cls(document)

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
        missing = error.kind.as_dict().get("property") if keyword == "required" else None
        if isinstance(rule, list) and missing is not None and missing in rule:
            reason = f"the key {missing!r} is required"
        elif keyword in ("additionalProperties", "unevaluatedProperties"):
            reason = "it has a key that the schema does not list"
        elif keyword is None or rule is False:
            reason = "the schema allows no value here"
        elif keyword == "type" or isinstance(rule, int | float):
            reason = f"it must meet {keyword}: {rule}"
        else:
            reason = f"it must meet {keyword}"
        return Violation(pointer(path), reason)

    def top_level(self) -> list[dict[str, Any]]:
        """The subschemas that the value as a whole must always meet: the root, its $ref and its allOf."""
        return self.applied([self.document], {"allOf"})

    def applied(self, schemas: Iterable[Any], through: Collection[str]) -> list[dict[str, Any]]:
        """The schemas, and those that they apply to the same value through $ref or the keywords."""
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
        """Whether it welcomes keys beyond its ``properties`` in so many words."""
        return any(
            "patternProperties" in schema or schema.get("additionalProperties", False) is not False
            for schema in self.top_level()
        )

    def forbids_key(self, name: str) -> bool:
        return any(
            schema.get("additionalProperties") is False
            and "patternProperties" not in schema
            and name not in schema.get("properties", ())
            for schema in self.top_level()
        )
