"""The strings of hidden values, and cutting them out of other text."""

import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus

from celery_workhorse.contracts.headers import PLACEHOLDER
from celery_workhorse.contracts.json_values import json_view

HIDDEN = "[hidden]"

# A shorter string would match inside unrelated words, so it is cut only where it is a word of its own.
# A shorter number is more likely a line number or a count than the secret, and is never cut.
_LONG = 6

# Up to this many strings are searched for one by one. More are looked up at each position of the text.
_FEW = 32

_NEEDS_NO_ESCAPE = re.compile(r"[A-Za-z0-9_.-]*")


def strings_in(value: Any, *, with_keys: bool = False, opens_objects: bool = True) -> Iterator[str]:
    """Each value in it, as it would be printed."""
    pending, seen = [value], {}
    while pending:
        item = pending.pop()
        if id(item) in seen or item is None or isinstance(item, bool):
            continue
        seen[id(item)] = item
        if isinstance(item, str):
            yield item
        elif isinstance(item, Mapping):
            pending += [*item, *item.values()] if with_keys else item.values()
        elif isinstance(item, list | tuple | set | frozenset):
            pending += item
        elif isinstance(item, bytes):
            yield from (item.decode(errors="replace"), repr(item)[2:-1])
        elif isinstance(item, int | float):
            # Python refuses to print a number of thousands of digits.
            if abs(item) < 10**100 and len(text := str(item)) >= _LONG:
                yield text
        elif opens_objects:
            try:
                yield str(item)
                pending.append(json_view(item)[0])
            except Exception:  # It runs the object's own code.
                # No further, or an object that refers to the app would lead to all that the process has.
                yield from strings_in(getattr(item, "__dict__", None), opens_objects=False)


def spellings_of(text: str) -> set[str]:
    """As it looks in a repr, in JSON and in a URL, and each line by itself."""
    if _NEEDS_NO_ESCAPE.fullmatch(text):
        return {text}
    raw = text.encode(errors="replace")
    lines = [line for line in text.splitlines() if len(line) >= _LONG]
    # The token of "Bearer TOKEN" is also used alone.
    lines += re.findall(r"^(?:Bearer|Basic|Token) +(\S+)\Z", text, re.IGNORECASE)
    # A repr escapes a single quote only if the text around the secret has a double one.
    escaped = [repr(text)[1:-1], repr(f'"{text}')[2:-1]]
    escaped += (json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1])
    twice = (repr(one)[1:-1] for one in escaped)
    return {text, *escaped, *twice, quote(raw), quote(raw, ""), quote_plus(raw), *lines}


class Texts:
    """Hidden strings in all their spellings. Its repr shows none of them."""

    def __init__(self, spellings: Iterable[str] = ()) -> None:
        self.spellings = frozenset(text for text in spellings if text.strip()) - {PLACEHOLDER, HIDDEN}

    @classmethod
    def of(cls, strings: Iterable[str]) -> "Texts":
        return cls(one for text in set(strings) - {PLACEHOLDER} for one in spellings_of(text))

    def __bool__(self) -> bool:
        return bool(self.spellings)

    def __or__(self, other: "Texts") -> "Texts":
        return Texts(self.spellings | other.spellings) if self and other else self or other

    def found_in(self, text: str) -> set[str]:
        return {text[start:end] for start, end in self._spans(text)}

    def cut(self, text: str, marker: str = HIDDEN) -> str:
        """The same object, if it holds none."""
        kept, position = [], 0
        for start, end in sorted(self._spans(text)):
            if start >= position:
                kept += [text[position:start], marker]
            position = max(position, end)
        return "".join([*kept, text[position:]]) if kept else text

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        if text in (PLACEHOLDER, HIDDEN):
            return
        for start, end in self._occurrences(text):
            if end - start >= _LONG or not (_is_inside_word(text, start) or _is_inside_word(text, end)):
                yield start, end

    def _occurrences(self, text: str) -> Iterator[tuple[int, int]]:
        if len(self.spellings) <= _FEW:
            for secret in self.spellings:
                end = 0
                while (start := text.find(secret, end)) >= 0:
                    yield start, (end := start + len(secret))
            return
        lengths, reach = self._lengths, 0
        for start, letter in enumerate(text):
            for length in (*lengths.get(text[start : start + _LONG], ()), *lengths.get(letter, ())):
                if reach < start + length <= len(text) and text[start : start + length] in self.spellings:
                    yield start, start + length
                    if length >= _LONG:
                        reach = start + length

    @functools.cached_property
    def _lengths(self) -> dict[str, set[int]]:
        """Of the long strings by their beginnings, and of the short ones by their first letters."""
        lengths: dict[str, set[int]] = {}
        for secret in self.spellings:
            lengths.setdefault(secret[: _LONG if len(secret) >= _LONG else 1], set()).add(len(secret))
        return lengths


NO_TEXTS = Texts()


def _is_inside_word(text: str, position: int) -> bool:
    return 0 < position < len(text) and text[position - 1 : position + 1].isalnum()
