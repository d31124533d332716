"""Limits on a schema. docs/schema-files.md states them."""

# For one file, and for the bundle, which is stored in one row and read by every producer.
MAX_BYTES = 32 * 1024 * 1024

MAX_SUBSCHEMAS = 200_000

# The validator's time to compile grows with the square of a chain of references.
MAX_REFERENCE_TARGETS = 10_000

# The validator follows $ref, allOf and the like on the native stack, once for each level of the value.
MAX_APPLIED_DEPTH = 100

# Two references to the same subschema double the work, so forty levels of them would never end.
MAX_APPLIED_SUBSCHEMAS = 1_000_000

# YAML aliases can double a document at each level in the same way.
MAX_ALIASED_VALUES = 500_000

# So that search=["/"] is refused instead of reading the whole disk.
MAX_SEARCHED_FILES = 20_000

# Every message carries its task's sensitive keys.
MAX_SENSITIVE_KEYS = 1_000

# For one string and one pattern. A step may scan the rest of the string, so a higher limit costs much time.
MAX_BACKTRACKING_STEPS = 10_000
