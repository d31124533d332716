"""The drafts of JSON Schema: their names, and the keywords that validate in each."""

import re
from typing import Any, NamedTuple

import referencing
import referencing.jsonschema


class Draft(NamedTuple):
    # What ``draft=`` takes.
    name: int | str
    # The draft whose rules it follows.
    number: int
    # Knows how this draft spells ids and anchors.
    specification: referencing.Specification[Any]
    rules: frozenset[str]

    def __str__(self) -> str:
        return f"draft {self.name}" if isinstance(self.name, int) else "OpenAPI 3.0"


_RULES_4 = frozenset({
    *("$ref", "additionalItems", "additionalProperties", "allOf", "anyOf", "dependencies", "enum"),
    *("exclusiveMaximum", "exclusiveMinimum", "items", "maximum", "maxItems", "maxLength", "maxProperties"),
    *("minimum", "minItems", "minLength", "minProperties", "multipleOf", "not", "oneOf", "pattern"),
    *("patternProperties", "properties", "required", "type", "uniqueItems"),
})  # fmt: skip
_RULES_6 = _RULES_4 | {"const", "contains", "propertyNames"}
_RULES_7 = _RULES_6 | {"else", "if", "then"}
_RULES_2019 = (_RULES_7 - {"dependencies"}) | {
    *("$recursiveRef", "dependentRequired", "dependentSchemas", "maxContains", "minContains"),
    *("unevaluatedItems", "unevaluatedProperties"),
}
_RULES_2020 = (_RULES_2019 - {"$recursiveRef", "additionalItems"}) | {"$dynamicRef", "prefixItems"}

DRAFTS: dict[object, Draft] = {
    draft.name: draft
    for draft in (
        Draft(4, 4, referencing.jsonschema.DRAFT4, _RULES_4),
        Draft(6, 6, referencing.jsonschema.DRAFT6, _RULES_6),
        Draft(7, 7, referencing.jsonschema.DRAFT7, _RULES_7),
        Draft(2019, 2019, referencing.jsonschema.DRAFT201909, _RULES_2019),
        Draft(2020, 2020, referencing.jsonschema.DRAFT202012, _RULES_2020),
        Draft("openapi-3.0", 4, referencing.jsonschema.DRAFT4, _RULES_4 | {"nullable"}),
    )
}
DEFAULT = DRAFTS[2020]

_DIALECT = re.compile(
    r"https?://(?:www\.)?json-schema\.org/draft[-/]0?(4|6|7|2019|2020)(?:-09|-12)?/(?:hyper-)?schema/?#?/?"
)
_ANY_DRAFT = re.compile(r"https?://json-schema\.org/schema#?")


def named_by(dialect: object) -> Draft | None:
    """The draft that a ``$schema`` names, if it is one of ours."""
    found = _DIALECT.fullmatch(dialect) if isinstance(dialect, str) else None
    return DRAFTS[int(found[1])] if found else None


def is_unknown(dialect: object) -> bool:
    """Whether a ``$schema`` is a vendor's own, or that of a draft before 4."""
    return dialect is not None and not named_by(dialect) and not _ANY_DRAFT.fullmatch(str(dialect))


def likely_for(schema: dict[str, Any]) -> int:
    """A draft to suggest in an error."""
    if "$defs" in schema or re.search(r"2020|oas/3\.[1-9]", str(schema.get("$schema"))):
        return 2020
    return 4 if "id" in schema or "draft-03" in str(schema.get("$schema")) else 7
