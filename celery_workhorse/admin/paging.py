"""Keyset paging. A cursor is the key of the last row shown, so a deep page costs what the first does."""

import base64
import json
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import TypeVar

from celery_workhorse.admin.errors import BadRequest

T = TypeVar("T")

DEFAULT_LIMIT = 50


def cut(rows: Sequence[T], limit: int, cursor: Callable[[T], object]) -> tuple[Sequence[T], str | None]:
    """``rows`` were read with a limit of one more, to learn whether another page follows."""
    return rows[:limit], str(cursor(rows[limit - 1])) if len(rows) > limit else None


def row_id(cursor: str | None) -> int | None:
    if cursor is None:
        return None
    if cursor.isascii() and cursor.isdigit() and len(cursor) <= 18:
        return int(cursor)
    raise _foreign(cursor)


def timed_cursor(when: datetime, task_id: str) -> str:
    return base64.urlsafe_b64encode(json.dumps([when.isoformat(), task_id]).encode()).decode()


def timed_key(cursor: str | None) -> tuple[datetime, str] | None:
    if cursor is None:
        return None
    try:
        when, task_id = json.loads(base64.urlsafe_b64decode(cursor))
        return datetime.fromisoformat(when), str(task_id)
    except (RecursionError, TypeError, ValueError):
        raise _foreign(cursor) from None


def _foreign(cursor: str) -> BadRequest:
    return BadRequest(f"{cursor!r} is not a cursor of this list. Pass the one that its last page ended with.")
