from hypothesis import HealthCheck, settings
from hypothesis import strategies as st


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def json_values(text, numbers):
    return st.recursive(
        st.none() | st.booleans() | numbers | text,
        lambda inner: st.lists(inner, max_size=4) | st.dictionaries(text, inner, max_size=4),
        max_leaves=12,
    )


NAMES = st.sampled_from(["a", "b", "c", "", "é", "a/b", "~", "*", "0"])
# Halves are exact in binary, which keeps clear of the known difference over multipleOf.
NUMBERS = st.integers(-4, 4) | st.integers(-8, 8).map(lambda number: number / 2)
VALUES = json_values(NAMES | st.text("abc1 é", max_size=4), NUMBERS)
COUNTS = st.integers(0, 3)
TYPES = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])
PATTERNS = st.sampled_from(["^a", "b$", "^[a-c]*$", "a|1", "^.{2}$", "(ab)+"])


def _schemas_around(inner):
    several = st.lists(inner, min_size=1, max_size=2)
    named = st.dictionaries(NAMES, inner, max_size=2)
    names = st.lists(NAMES, max_size=2, unique=True)
    keywords = {
        "type": TYPES | st.lists(TYPES, min_size=1, max_size=3, unique=True),
        "const": VALUES,
        "enum": st.lists(VALUES, min_size=1, max_size=3),
        "multipleOf": st.sampled_from([0.5, 1, 2, 3]),
        "pattern": PATTERNS,
        "format": st.sampled_from(["email", "uuid", "date"]),
        "uniqueItems": st.booleans(),
        "required": names,
        "dependentRequired": st.dictionaries(NAMES, names, max_size=2),
        "patternProperties": st.dictionaries(PATTERNS, inner, max_size=2),
        **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], NUMBERS),
        **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], COUNTS),
        **dict.fromkeys(["minProperties", "maxProperties", "minContains", "maxContains"], COUNTS),
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], several),
        **dict.fromkeys(["properties", "dependentSchemas"], named),
        **dict.fromkeys(["not", "if", "then", "else", "items", "contains", "propertyNames"], inner),
        **dict.fromkeys(["additionalProperties", "unevaluatedProperties", "unevaluatedItems"], inner),
    }
    pairs = st.one_of(*(st.tuples(st.just(keyword), value) for keyword, value in keywords.items()))
    return st.lists(pairs, min_size=1, max_size=3).map(dict)


SCHEMAS = _schemas_around(_schemas_around(st.booleans() | _schemas_around(st.booleans())))
