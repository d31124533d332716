"""Choosing, listing and discarding dead letters."""

import re
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from celery_workhorse.admin import paging
from celery_workhorse.admin.context import Admin
from celery_workhorse.admin.errors import BadRequest, NotFound
from celery_workhorse.admin.text import command, counted
from celery_workhorse.contracts.errors import VersionName
from celery_workhorse.contracts.headers import version_name
from celery_workhorse.store import audit
from celery_workhorse.store.admin import dead_letters as stored
from celery_workhorse.store.admin import statements, version_references
from celery_workhorse.store.admin.dead_letters import Filter
from celery_workhorse.store.connection import Connection

__all__ = ["REASONS", "Filter"]

REASONS = (
    "failed",
    "rejected",
    "undecodable",
    "unknown_task",
    "killed_worker",
    "worker_lost",
    "unroutable",
    "chord_too_large",
)

Progress = Callable[[int], object]


class DeadLetter(NamedTuple):
    id: str
    task: str | None
    version: VersionName | None
    queue: str
    reason: str
    error_type: str | None
    enqueued_at: datetime
    died_at: datetime


class Page(NamedTuple):
    dead_letters: list[DeadLetter]
    next: str | None


class DeadLetterSelection(NamedTuple):
    """The letters that matched at one moment. One that dies later, or again, is not among them."""

    filter: Filter
    total: int


def id_of(letter_id: int, task_id: str | None) -> str:
    """A message that is no task has no task id to go by."""
    return f"letter-{letter_id}" if task_id is None else task_id


def version_of(column: str | None) -> VersionName | None:
    name = version_name(column)
    return column if name is None else name


def with_ids(ids: Sequence[str]) -> Filter:
    numbers = (re.fullmatch("letter-([0-9]{1,18})", given) for given in ids)
    return Filter(task_ids=ids, letter_ids=[int(number[1]) for number in numbers if number])


def page(admin: Admin, chosen: Filter, after: str | None = None, limit: int = paging.DEFAULT_LIMIT) -> Page:
    """Newest first."""
    _check(chosen)
    found = stored.page(admin.database, chosen, before=paging.row_id(after), limit=limit + 1)
    rows, cursor = paging.cut(found, limit, lambda row: row.letter_id)
    return Page([listed(row) for row in rows], cursor)


def listed(row: stored.DeadLetterSummary) -> DeadLetter:
    return DeadLetter(id_of(row.letter_id, row.task_id), row.task, version_of(row.version), *row[4:])


def choose(admin: Admin, chosen: Filter) -> DeadLetterSelection:
    """Raises ``NotFound`` if any id that was given has no letter, so that a typo changes nothing."""
    _check(chosen)
    total, last = stored.count(admin.database, chosen)
    if chosen.task_ids is not None:
        found = {id_of(*row[:2]) for row in stored.page(admin.database, chosen, before=None, limit=total)}
        if missing := [given for given in chosen.task_ids if given not in found]:
            raise NotFound(
                f"There is no dead letter with the id {', '.join(map(repr, missing))}. Nothing was changed. "
                f"{command('tasks', 'show', missing[0])} tells what has become of the task."
            )
    return DeadLetterSelection(chosen._replace(through=last), total)


def batches(admin: Admin, selection: DeadLetterSelection, progress: Progress) -> Iterator[list[int]]:
    for batch in version_references.batches(stored.find(admin.database, selection.filter)):
        yield batch
        progress(len(batch))


def discard(admin: Admin, selection: DeadLetterSelection, progress: Progress = int) -> int:
    total = 0
    for batch in batches(admin, selection, progress):
        with statements.transaction(admin.database) as connection:
            ids = [id_of(*letter) for letter in stored.discard(connection, batch)]
            record(admin, connection, "discard", ids)
        total += len(ids)
    return total


def record(admin: Admin, connection: Connection, action: str, ids: list[str], **detail: Any) -> None:
    if ids:
        subject = ids[0] if len(ids) == 1 else counted(len(ids), "task")
        audit.record(connection, admin.actor, action, subject, ids=ids, **detail)


def _check(chosen: Filter) -> None:
    if chosen.reason not in (None, *REASONS):
        raise BadRequest(f"{chosen.reason!r} is not a reason. They are: {', '.join(REASONS)}.")
