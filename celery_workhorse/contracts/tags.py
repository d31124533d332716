"""What a tag may be: a name and a value, both text, by which operators find a task."""

import enum
import uuid
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

# The header that holds a message's tags, as {name: value}.
TAGS = "workhorse_tags"

MOST_TAGS = 8
MOST_BYTES = 200

Tags = Mapping[str, str]

NAME_RULE = f"a tag's name is printable text of 1 to {MOST_BYTES} bytes, without ="
VALUE_RULE = f"a tag's value is a string, a number or a UUID, of 1 to {MOST_BYTES} bytes and without NUL"


def is_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and "=" not in name and _fits(name)


def text_of(value: object) -> str | None:
    """None for a value that cannot be a tag's."""
    if type(value) is not str:
        if isinstance(value, enum.Enum):
            return text_of(value.value)
        if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal | uuid.UUID):
            return None
        # Python refuses to print a number of thousands of digits.
        if isinstance(value, int) and abs(value) >= 10**MOST_BYTES:
            return None
        value = str(value)
    return value if _fits(value) else None


def _fits(text: str) -> bool:
    try:
        return 0 < len(text) <= MOST_BYTES and "\0" not in text and len(text.encode()) <= MOST_BYTES
    except UnicodeEncodeError:
        return False


def problem_with(given: object) -> str | None:
    """For tags that a caller states. It quotes no value."""
    if not isinstance(given, Mapping):
        return f'they must be a dict, as in {{"order_id": 4711}}, and not a {type(given).__name__}'
    if len(given) > MOST_TAGS:
        return f"there are {len(given)}, and a call may have {MOST_TAGS}"
    for name, value in given.items():
        if not is_name(name):
            return f"{name!r:.{MOST_BYTES}} is no name: {NAME_RULE}"
        if text_of(value) is None:
            return f"the {type(value).__name__} given for {name!r} is no value: {VALUE_RULE}"
    return None


def sound(given: object) -> dict[str, str]:
    """As much of it as can be tags. Anyone may have written a header."""
    if not isinstance(given, Mapping):
        return {}
    pairs = [(name, text) for name, value in given.items() if is_name(name) and (text := text_of(value))]
    return dict(pairs[:MOST_TAGS])


def of_request(fields: Mapping[str, Any]) -> dict[str, str]:
    """Celery makes each header a field of the request, except in protocol 1."""
    given = fields.get(TAGS)
    if given is None and type(headers := fields.get("headers")) is dict:
        given = headers.get(TAGS)
    return {} if given is None else sound(given)


def shared(each: Iterable[Tags]) -> dict[str, str]:
    first, *others = [*each] or [{}]
    return {name: value for name, value in first.items() if all(one.get(name) == value for one in others)}


def to_column(tags: Tags | None) -> list[str] | None:
    return [f"{name}={value}" for name, value in tags.items()] if tags else None


def from_column(column: Iterable[str] | None) -> dict[str, str]:
    return {name: value for name, _, value in (tag.partition("=") for tag in column or ())}
