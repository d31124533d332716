"""The set of rows that a bulk action was counted on, and the batches in which it is worked through."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from celery_workhorse.db import audit
from celery_workhorse.db.connection import Connection
from celery_workhorse.operations import scans
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.text import counted

Progress = Callable[[int], object]

# A sample meets enough of so many rows to be within about a tenth.
_ESTIMATED_FROM = 100_000


class Selection(NamedTuple):
    """The rows that matched at one moment. One that comes later, or again, has a higher id."""

    rows: scans.Rows
    total: int
    through: int
    after: int = 0
    total_is_exact: bool = True


def select(admin: Admin, rows: scans.Rows, *, quick: bool = False) -> Selection:
    """With ``quick``, the total of a very large set is an estimate. The set itself is as definite."""
    if quick:
        through = scans.last_id(admin.database, rows)
        if (about := scans.estimate(admin.database, rows) or 0) >= _ESTIMATED_FROM:
            return Selection(rows, about, through, total_is_exact=False)
    return Selection(rows, *scans.count(admin.database, rows))


def first_part(admin: Admin, selection: Selection, size: int) -> Selection:
    """For a caller that cannot stay for the whole action. The rest begins after the part's ``through``."""
    rows = selection.rows._replace(where=selection.rows.between(0, selection.through))
    ids, _ = scans.find(
        admin.database, rows, after=selection.after, descending=False, limit=size + 1, to_the_end=True
    )
    if len(ids) > size:
        return selection._replace(total=size, through=ids[size - 1])
    return selection._replace(total=len(ids))


def first_ids(admin: Admin, selection: Selection, limit: int) -> list[int]:
    """The rows that a confirmation names."""
    rows = selection.rows._replace(where=selection.rows.between(0, selection.through))
    limit = min(limit, selection.total)
    if not limit:
        return []
    return scans.find(admin.database, rows, after=None, descending=False, limit=limit, to_the_end=True).ids


def batches(admin: Admin, selection: Selection, progress: Progress) -> Iterator[list[int]]:
    for found in scans.sizes(admin.database, selection.rows, selection.after, selection.through):
        for batch in scans.batches(found):
            yield batch
            progress(len(batch))


def record(
    admin: Admin,
    connection: Connection,
    action: str,
    ids: list[str],
    of: Selection | None = None,
    **detail: object,
) -> None:
    """Write one batch to the audit, in its own transaction."""
    if of is not None and of.rows.filters:
        detail["filter"] = of.rows.filters
    if ids:
        subject = ids[0] if len(ids) == 1 else counted(len(ids), "task")
        audit.record(connection, admin.actor, action, subject, ids=ids, **detail)
