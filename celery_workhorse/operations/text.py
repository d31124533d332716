"""Users' text, times and records, made fit to show."""

import contextlib
import json
import math
import re
import shlex
import unicodedata
from datetime import datetime, timedelta, timezone
from typing import Any

from celery_workhorse.operations.errors import BadRequest

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}

# The two joiners, and the three marks that give a direction to punctuation but override none.
_JOINERS = "\u200c\u200d\u200e\u200f\u061c"

# The group is the flag of a region, such as Scotland, which is spelled with invisible tags.
_NOT_ASCII_TEXT = re.compile("(\U0001f3f4[\U000e0061-\U000e007a]{5}\U000e007f)|[^ -~][^ -~\U0001f3f4]*")

# A doubled backslash is matched too, so that what follows it is not taken for an escape.
_ESCAPE = re.compile(r"\\\\|\\u([0-9a-f]{4})|\\U(000[0-9a-f]{5})")


def printable(text: str, *, lines: bool = False) -> str:
    """Escapes whatever could steer a terminal, reorder a line or hide in it."""
    if text.isprintable():
        return text
    return _NOT_ASCII_TEXT.sub(lambda found: found[1] or _escaped(found[0], lines), text)


def _escaped(run: str, lines: bool) -> str:
    """A joiner or a direction mark is a part of the spelling where it stands beside a letter or an emoji."""
    shown = []
    for position, character in enumerate(run):
        is_spelling = character in _JOINERS and any(
            map(_is_visible, run[max(0, position - 1) : position + 2])
        )
        stays = _is_visible(character) or is_spelling or (lines and character == "\n")
        shown.append(character if stays else character.encode("unicode_escape").decode())
    return "".join(shown)


def _is_visible(character: str) -> bool:
    # An emoji may be newer than this Python.
    is_emoji = "\U0001f000" <= character <= "\U0001faff"
    return character.isprintable() or is_emoji or unicodedata.category(character) == "Zs"


def as_written(error: str) -> str:
    """An error is stored as its repr, which escapes joiners and wide spaces. This puts them back."""

    def restore(escape: re.Match[str]) -> str:
        character = chr(int(escape[1] or escape[2] or "0", 16))
        is_flag_tag = "\U000e0061" <= character <= "\U000e007f"
        return character if character in _JOINERS or is_flag_tag or _is_visible(character) else escape[0]

    return _ESCAPE.sub(restore, error)


def header(name: str, value: object) -> str:
    """Celery writes a message's times in the sender's zone. They are shown as all other times are."""
    with contextlib.suppress(OverflowError, ValueError):
        if name in ("eta", "expires") and (when := datetime.fromisoformat(str(value))).tzinfo:
            return moment(when)
    return str(value)


def command(*words: object, with_app: bool = False) -> str:
    """A command for a message to suggest. Pasted into a shell, a name in it is still only a name."""
    return f"`celery {'-A APP ' if with_app else ''}workhorse {shlex.join(map(str, words))}`"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    for unit, size in _UNITS.items():
        if seconds >= 2 * size:
            return f"{int(seconds // size)}{unit}"
    return f"{int(seconds)}s"


def moment(when: datetime) -> str:
    return when.astimezone(timezone.utc).strftime("%Y-%m-%d %H:%M:%SZ")


def relative(when: datetime) -> str:
    seconds = (datetime.now(timezone.utc) - when).total_seconds()
    return f"{duration(seconds)} ago" if seconds >= 0 else f"in {duration(-seconds)}"


def parse_seconds(text: str) -> int | None:
    """From a length such as 90m."""
    found = re.fullmatch(r"([0-9]{1,18}) ?([dhms])", text)
    return int(found[1]) * _UNITS[found[2]] if found else None


def parse_since(text: str) -> datetime:
    """An age, or a time that says its zone."""
    try:
        if (age := parse_seconds(text)) is not None:
            return datetime.now(timezone.utc) - timedelta(seconds=age)
        when = datetime.fromisoformat(text.replace("Z", "+00:00"))
        if when.tzinfo:
            return when.astimezone(timezone.utc)
    except (OverflowError, ValueError):
        pass
    raise BadRequest(
        f"{text!r} is neither an age, such as 90m, 2h or 7d, nor a time with its zone, "
        "such as 2026-03-01T14:00Z.",
        field="since",
    )


def as_json(value: Any, *, indent: int | None = 2, ascii_only: bool = True) -> str:
    return json.dumps(_plain(value), indent=indent, ensure_ascii=ascii_only)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        # The commands put these into words.
        value = {name: field for name, field in value._asdict().items() if name != "next_steps"}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, datetime):
        return value.astimezone(timezone.utc).isoformat()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
