"""Choosing, listing, grouping and discarding dead letters."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from celery_workhorse.contracts.errors import VersionName
from celery_workhorse.contracts.headers import version_name
from celery_workhorse.contracts.tags import Tags, from_column
from celery_workhorse.db.connection import Connection
from celery_workhorse.operations import paging, redacted_outcomes, scans, selections, statements
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.dead_letters import failed_chords_sql
from celery_workhorse.operations.dead_letters import sql as stored
from celery_workhorse.operations.dead_letters.sql import Filter, Group
from celery_workhorse.operations.errors import NextStep, NotFound
from celery_workhorse.operations.selections import Progress, Selection

__all__ = ["REASONS", "Filter", "Progress"]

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

# A quick look groups only the newest letters.
QUICKLY_GROUPED = 20_000


class DeadLetter(NamedTuple):
    id: str
    task: str | None
    version: VersionName | None
    queue: str
    reason: str
    error_type: str | None
    enqueued_at: datetime
    died_at: datetime
    # A task that dies again gets a new one.
    letter_id: int
    tags: Tags
    release: str | None


class Page(NamedTuple):
    dead_letters: list[DeadLetter]
    next: str | None
    previous: str | None
    total: int
    total_is_exact: bool


class Groups(NamedTuple):
    groups: list[Group]
    # How many groups there are, and how many letters they have together.
    total: int
    dead_letters: int


def id_of(letter_id: int, task_id: str | None) -> str:
    """A message that is no task has no task id to go by."""
    return f"letter-{letter_id}" if task_id is None else task_id


def version_of(column: str | None) -> VersionName | None:
    name = version_name(column)
    return column if name is None else name


def with_ids(ids: Sequence[str]) -> Filter:
    """An id that was pasted with spaces round it finds its task too."""
    numbers = (re.fullmatch("letter-([0-9]{1,18})", given.strip()) for given in ids)
    return Filter(task_ids=ids, letter_ids=[int(number[1]) for number in numbers if number])


def rows_of(admin: Admin, chosen: Filter) -> scans.Rows:
    chosen.check(reason=REASONS)
    return chosen.rows(redacted_outcomes.withheld_errors(admin) if chosen.text is not None else None)


def page(admin: Admin, chosen: Filter, position: paging.Position) -> Page:
    """Newest first."""
    ids, place = paging.ids(admin.database, rows_of(admin, chosen), position, newest_first=True)
    return Page(by_row(admin, ids), *place)


def by_row(admin: Admin, letter_ids: Sequence[int]) -> list[DeadLetter]:
    return [_listed(row) for row in stored.summaries(admin.database, Filter(letter_ids=letter_ids))]


def _listed(row: stored.DeadLetterSummary) -> DeadLetter:
    name = id_of(row.letter_id, row.task_id)
    return DeadLetter(
        name, row.task, version_of(row.version), *row[4:9], row.letter_id, from_column(row.tags), row.release
    )


def groups(admin: Admin, chosen: Filter, limit: int, *, quick: bool = False) -> Groups:
    """By task and error type, the largest first."""
    found = stored.groups(admin.database, rows_of(admin, chosen), QUICKLY_GROUPED if quick else None)
    return Groups(found[:limit], len(found), sum(group.dead_letters for group in found))


def choose(admin: Admin, chosen: Filter) -> Selection:
    """Raises ``NotFound`` if any id that was given has no letter, so that a typo changes nothing."""
    if chosen.task_ids is not None:
        either = with_ids([*chosen.task_ids, *(given.strip() for given in chosen.task_ids)])
        found = {id_of(*row[:2]) for row in stored.summaries(admin.database, either)}
        ids = [given if given in found else given.strip() for given in chosen.task_ids]
        if missing := [given for given in ids if given not in found]:
            raise NotFound(
                f"There is no dead letter with the id {', '.join(map(repr, missing))}. Nothing was changed.",
                next_steps=[NextStep("show_task", missing[0])],
            )
        chosen = with_ids(ids)
    return selections.select(admin, rows_of(admin, chosen))


def discard(admin: Admin, selection: Selection, progress: Progress = int) -> int:
    total = 0
    for batch in selections.batches(admin, selection, progress):
        with transactions(admin) as (broker, backend):
            ids = [id_of(*letter) for letter in stored.discard(broker, batch)]
            failed_chords_sql.forget(backend, ids)
            selections.record(admin, broker, "discard", ids, selection)
        total += len(ids)
    return total


@contextlib.contextmanager
def transactions(admin: Admin) -> Iterator[tuple[Connection, Connection]]:
    """Of two, the results' commits first, so that the outcome which a redrive clears is never the new one."""
    with statements.transaction(admin.database) as broker:
        if admin.results is admin.database:
            yield broker, broker
        else:
            with statements.transaction(admin.results) as backend:
                yield broker, backend
