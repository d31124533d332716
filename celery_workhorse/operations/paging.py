"""Keyset paging. A cursor is the key of a row, so a deep page costs what the first does."""

import base64
import json
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import NamedTuple, TypeVar

from celery_workhorse.db.database import Database
from celery_workhorse.operations import scans
from celery_workhorse.operations.errors import BadRequest

T = TypeVar("T")

DEFAULT_LIMIT = 50


class Position(NamedTuple):
    """Which page of a list is wanted."""

    after: str | None = None
    before: str | None = None
    limit: int = DEFAULT_LIMIT
    # Whether to give a short page, and not to search a long table to its end.
    quick: bool = False
    # Whether the total is wanted.
    counts: bool = True

    @property
    def cursor(self) -> str | None:
        if self.after is not None and self.before is not None:
            raise BadRequest("A page is either after one cursor or before another, and not both.")
        return self.after if self.before is None else self.before


class Place(NamedTuple):
    """Where a page is in its list."""

    next: str | None
    previous: str | None
    total: int
    total_is_exact: bool


def ids(
    database: Database, rows: scans.Rows, position: Position, *, newest_first: bool
) -> tuple[Sequence[int], Place]:
    start, descending = row_id(position.cursor), newest_first == (position.before is None)
    found, stopped_at = scans.find(
        database,
        rows,
        after=start,
        descending=descending,
        limit=position.limit + 1,
        to_the_end=not position.quick,
    )
    onward = found[position.limit - 1] if len(found) > position.limit else stopped_at
    # One step past the cursor, so that the way back begins with the cursor's own row.
    back = None if start is None else max(0, start + (-1 if descending else 1))
    return placed(found[: position.limit], position, onward, back, lambda: scans.total(database, rows))


def cut(
    found: Sequence[T], position: Position, cursor: Callable[[T], str], count: Callable[[], int]
) -> tuple[Sequence[T], Place]:
    """``found`` were read away from the cursor, with a limit of one more, to learn whether more follow."""
    onward = cursor(found[position.limit - 1]) if len(found) > position.limit else None
    back = position.cursor and (cursor(found[0]) if found else position.cursor)
    return placed(found[: position.limit], position, onward, back, lambda: scans.Total(count(), True))


def placed(
    rows: Sequence[T], position: Position, onward: object, back: object, count: Callable[[], scans.Total]
) -> tuple[Sequence[T], Place]:
    is_whole = onward is None and back is None
    total, is_exact = count() if position.counts and not is_whole else (len(rows), is_whole)
    further, nearer = (None if cursor is None else str(cursor) for cursor in (onward, back))
    if position.before is None:
        return rows, Place(further, nearer, max(total, len(rows)), is_exact)
    return rows[::-1], Place(nearer, further, max(total, len(rows)), is_exact)


def row_id(cursor: str | None) -> int | None:
    if cursor is None:
        return None
    if cursor.isascii() and cursor.isdigit() and len(cursor) <= 18:
        return int(cursor)
    raise foreign(cursor)


def timed_cursor(when: datetime, task_id: str) -> str:
    return base64.urlsafe_b64encode(json.dumps([when.isoformat(), task_id]).encode()).decode()


def timed_key(cursor: str | None) -> tuple[datetime, str] | None:
    if cursor is None:
        return None
    try:
        when, task_id = json.loads(base64.urlsafe_b64decode(cursor))
        return datetime.fromisoformat(when), str(task_id)
    except (RecursionError, TypeError, ValueError):
        raise foreign(cursor) from None


def foreign(cursor: str) -> BadRequest:
    return BadRequest(f"{cursor!r} is not a cursor of this list. Pass the one that its last page ended with.")
