"""What operators have done."""

from collections.abc import Sequence
from typing import NamedTuple

from celery_workhorse.operations import paging
from celery_workhorse.operations.audit import sql as stored
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.errors import NotFound

_MOST_OF_A_TASK = 20


class Page(NamedTuple):
    actions: Sequence[stored.Entry]
    next: str | None
    previous: str | None
    total: int
    total_is_exact: bool


def page(admin: Admin, position: paging.Position) -> Page:
    """Newest first."""
    start, older = paging.row_id(position.cursor), position.before is None
    found = stored.entries(admin.database, start, position.limit + 1, older=older)
    entries, place = paging.cut(
        found, position, lambda entry: str(entry.id), lambda: stored.count(admin.database)
    )
    return Page(entries, *place)


def entry(admin: Admin, entry_id: int) -> stored.Entry:
    if (found := stored.entry(admin.database, entry_id)) is None:
        raise NotFound(f"The audit has no entry {entry_id}.")
    return found


def of_task(admin: Admin, task_id: str) -> list[stored.Entry]:
    return stored.naming(admin.database, task_id, _MOST_OF_A_TASK)


def latest(admin: Admin, limit: int) -> list[stored.Entry]:
    return stored.entries(admin.database, None, limit, older=True)
