"""A value's plain JSON view, which is what schemas see, and its size as PostgreSQL measures it."""

import base64
import datetime
import decimal
import math
import re
import uuid
from collections.abc import Callable, Mapping
from json.encoder import encode_basestring
from typing import Any

from celery_workhorse.contracts.errors import MAX_BYTES

MAX_DEPTH = 128
DEFAULT_MAX_BYTES = 1024 * 1024
SCALARS = frozenset({str, int, float, bool, type(None)})
_TEXT = frozenset({str})

# Past its limit a value is still counted, so that the error can give its size, but only this far:
# one that holds the same list many times over is small in memory and endless as JSON.
_MAX_COUNTED_CONTAINERS = 100_000
_MAX_COUNTED_BYTES = 2 * MAX_BYTES

_SURROGATE = re.compile("[\ud800-\udfff]")

# Each is given an object of a type unknown here, and returns a simpler one or raises TypeError.
converters: list[Callable[[Any], Any]] = []


class NotJSON(Exception):
    """The value has no JSON view. The text says why without quoting it."""


class TooLarge(Exception):
    def __init__(self, size: int) -> None:
        self.size = size


def json_view(value: Any, max_bytes: int = MAX_BYTES) -> tuple[Any, int]:
    """The view, and ``octet_length(view::jsonb::text)``."""
    walk = _Walk(max_bytes)
    view = walk.visit(value, 0)
    if walk.size > max_bytes:
        raise TooLarge(walk.size)
    return view, walk.size


def has_text_keys(value: dict[Any, Any]) -> bool:
    """Plain strings, every one."""
    return _TEXT.issuperset(map(type, value))


def view_within(value: Any, max_bytes: int) -> Any:
    """The view alone. The usual payload, a few simple values far below the limit, is its own."""
    if type(value) is dict and _is_flat_and_within(value, max_bytes):
        return value
    return json_view(value, max_bytes)[0]


def _is_flat_and_within(value: dict[Any, Any], max_bytes: int) -> bool:
    characters = 0
    for key, item in value.items():
        if type(key) is not str or not key.isascii():
            return False
        characters += len(key)
        kind = type(item)
        if kind is str:
            # No surrogate is printable.
            if not (item.isascii() or item.isprintable()):
                return False
            characters += len(item)
        elif kind is int or kind is float:
            # Also false for NaN.
            if not -1e18 < item < 1e18:
                return False
        elif kind is not bool and item is not None:
            return False
    # A character takes six bytes at most, and the smallest float, written out, some 330.
    return 6 * characters + 400 * len(value) + 2 <= max_bytes


class _Walk:
    __slots__ = ("containers", "max_bytes", "size")

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.size = 0
        self.containers = 0

    def visit(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str:
            return self.text(value)
        if kind is dict or kind is list or kind is tuple:
            return self.container(value, depth + 1)
        if kind is int:
            self.size += len(_digits(value))
        elif value is None or value is True:
            self.size += 4
        elif value is False:
            self.size += 5
        elif kind is float:
            self.size += len(_numeric(value))
        else:
            return self.visit(simplify(value), depth)
        return value

    def text(self, value: str) -> str:
        if value.isascii():
            self.size += len(encode_basestring(value))
        else:
            if _SURROGATE.search(value):
                # Two halves become one character in transit. A lone one travels as a six-byte escape,
                # and the validator, which cannot read it, sees a replacement character of three.
                joined = value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
                value, lone = _SURROGATE.subn("\ufffd", joined)
                self.size += 3 * lone
            self.size += len(encode_basestring(value).encode())
        if self.size > _MAX_COUNTED_BYTES:
            raise TooLarge(self.size)
        return value

    def container(self, value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise NotJSON(f"it is nested more than {MAX_DEPTH} levels deep")
        if self.size > self.max_bytes:
            self.containers += 1 + len(value) // 4
            if self.containers > _MAX_COUNTED_CONTAINERS or self.size > _MAX_COUNTED_BYTES:
                raise TooLarge(self.size)
        visit = self.visit
        if type(value) is not dict:
            self.size += 2 * len(value) or 2
            return [visit(item, depth) for item in value]
        self.size += 4 * len(value) or 2
        view = {}
        for key, item in value.items():
            if (
                type(key) is str
                and type(item) is str
                and key.isascii()
                and item.isascii()
                and len(item) < 256
            ):
                # The commonest pair, without three calls.
                self.size += len(encode_basestring(key + item)) + 2
                view[key] = item
            else:
                view[self.text(key if type(key) is str else key_text(key))] = visit(item, depth)
        if len(view) != len(value):
            raise NotJSON("two of its keys are the same once they are strings")
        return view


def _digits(value: int) -> str:
    try:
        return repr(value)
    except ValueError:
        raise NotJSON("it holds an integer that is too long to write out") from None


def _numeric(value: float) -> str:
    """As PostgreSQL prints a number: no exponent and no negative zero."""
    if not math.isfinite(value):
        raise NotJSON("it holds NaN or an infinity")
    text = repr(value or 0.0)
    return format(decimal.Decimal(text), "f") if "e" in text else text


def key_text(key: Any) -> str:
    """The string that a key becomes in JSON."""
    if key is None or isinstance(key, bool):
        return {None: "null", True: "true", False: "false"}[key]
    plain = key if type(key) in (str, int, float, tuple) else simplify(key)
    if type(plain) is str:
        return plain
    if type(plain) is int:
        return _digits(plain)
    if type(plain) is float:
        _numeric(plain)
        return repr(plain)
    raise NotJSON(f"it has a key of type {type(key).__name__}")


def simplify(value: Any) -> Any:
    """A value of one of JSON's own types, or a tuple, for an object of any other. Items stay as they are."""
    kind = type(value)
    # A converter may answer with another object that needs one; a few rounds cover that, and end a loop.
    for _ in range(8):
        value = _convert(value)
        if value is None or type(value) in (str, int, float, bool, dict, list, tuple):
            return value
    raise NotJSON(f"it holds an object of type {kind.__name__}, which has no JSON form")


def _convert(value: Any) -> Any:
    # The base class's own methods, as in the json module: an enum member is its value.
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int.__int__(value)
    if isinstance(value, float):
        return float.__float__(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal) and not value.is_finite():
        raise NotJSON("it holds NaN or an infinity")
    if isinstance(value, decimal.Decimal | uuid.UUID):
        return str(value)
    if isinstance(value, bytes | bytearray):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    for convert in (*converters, _dump_model):
        try:
            return convert(value)
        except Exception:  # It runs the object's own code, whose errors may quote the object.
            continue
    return value


def _dump_model(value: Any) -> Any:
    return value.model_dump(mode="json")


def copy_containers(value: Any, depth: int = 0) -> Any:
    """A copy that shares no list or dict with the value. Several times quicker than ``deepcopy``."""
    kind = type(value)
    if depth > MAX_DEPTH:
        return value
    if kind is dict:
        if SCALARS.issuperset(map(type, value.values())):
            return value.copy()
        return {
            key: item if type(item) in SCALARS else copy_containers(item, depth + 1)
            for key, item in value.items()
        }
    if kind is list or kind is tuple:
        return kind([copy_containers(item, depth + 1) for item in value])
    return value
