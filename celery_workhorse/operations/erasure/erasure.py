"""Erasing the tasks that have one tag. Each step goes by the tag, so a run can be killed and repeated."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from celery import Celery
from celery.backends.base import DisabledBackend

from celery_workhorse.contracts.tags import Tags
from celery_workhorse.db import limits, purging
from celery_workhorse.db.database import Database
from celery_workhorse.operations import statements
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.dead_letters import dead_letters, failed_chords_sql
from celery_workhorse.operations.erasure import audit_entries, untagged
from celery_workhorse.operations.erasure import sql as stored
from celery_workhorse.operations.errors import BadRequest
from celery_workhorse.operations.selections import Progress
from celery_workhorse.task import flow_keys
from celery_workhorse.worker.purging import end_as_revoked

T = TypeVar("T")

_BATCH = 500

# A task that ends meanwhile sends its next step, which the next round finds. A producer may never stop.
_MOST_ROUNDS = 10


class Erasure(NamedTuple):
    """How many of each were erased, or would be."""

    waiting: int = 0
    # These are cancelled, and are stored until they end.
    running: int = 0
    dead_letters: int = 0
    results: int = 0
    attempts: int = 0
    chord_parts: int = 0
    schedules: int = 0
    pauses: int = 0


def count(admin: Admin, tags: Tags) -> Erasure:
    tag = "=".join(_only(tags))
    tables = (*stored.OF_TASKS, *stored.OF_THE_TAG, stored.CHORD_PARTS, stored.MESSAGES)
    counts = {table.counted_as: stored.count(_home(admin, table), table, tag) for table in tables}
    for table in stored.OF_CALLS:
        counts[table.counted_as] += len(untagged.find(admin, table, *_only(tags)))
    running = stored.count(admin.database, stored.MESSAGES, tag, purging.IS_RUNNING)
    return Erasure(**{**counts, "waiting": max(0, counts["waiting"] - running), "running": running})


def erase(admin: Admin, tags: Tags, progress: Progress = int) -> Erasure:
    run = _Run(admin, *_only(tags), progress)
    run.erase()
    return Erasure(**run.counts)


def _only(tags: Tags) -> tuple[str, str]:
    if len(tags) != 1:
        raise BadRequest(f"An erasure goes by exactly one tag, and not by {len(tags)}.", field="tag")
    return next(iter(tags.items()))


def _home(admin: Admin, table: stored.Table) -> Database:
    return admin.database if table.home == "broker" else admin.results


def _batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))


class _Run:
    def __init__(self, admin: Admin, name: str, value: str, progress: Progress) -> None:
        self._admin, self._progress = admin, progress
        self._name, self._value, self._tag = name, value, f"{name}={value}"
        self.counts: collections.Counter[str] = collections.Counter()
        self._seen: set[int] = set()
        self._entry = audit_entries.begin(admin, name)

    def erase(self) -> None:
        admin = self._admin
        for table in stored.OF_CALLS:
            untagged.add_tag(admin, table, self._name, self._value)
        for _ in range(_MOST_ROUNDS):
            # First of all, since a dead letter or a pause that is deleted may let a waiting task start.
            live = self._revoke_live()
            self._delete_finished()
            self._end(live)
            # Counted before the last sweep: whatever had ended by then is visible to it.
            left = stored.count(admin.database, stored.MESSAGES, self._tag)
            self._delete_finished()
            if left <= stored.count(admin.database, stored.MESSAGES, self._tag, stored.IS_REVOKED_RUN):
                break
        self._free_rate_slots()
        audit_entries.cut_value(admin, self._name, self._value)
        self.counts["running"] = left
        audit_entries.set_counts(admin, self._entry, Erasure(**self.counts)._asdict())

    def _count(self, field: str, number: int) -> None:
        if number:
            self.counts[field] += number
            audit_entries.set_counts(self._admin, self._entry, self.counts)
            self._progress(number)

    def _revoke_live(self) -> list[stored.LiveMessage]:
        database, live = self._admin.database, list[stored.LiveMessage]()
        while found := stored.live_messages(database, self._tag, live[-1].id if live else 0):
            for batch in _batches(found):
                with statements.transaction(database) as connection:
                    stored.revoke(connection, [message.task_id for message in batch], self._name)
            live += found
        return live

    def _delete_finished(self) -> None:
        admin = self._admin
        for table in stored.OF_THE_TAG:
            self._delete(table)
        with statements.transaction(admin.results) as connection:
            parts = stored.empty_chord_parts(connection, self._tag)
        self._count(stored.CHORD_PARTS.counted_as, parts)
        for table in stored.OF_TASKS:
            while task_ids := stored.task_ids(_home(admin, table), table, self._tag):
                for batch in _batches(task_ids):
                    self._delete_of(batch)
                if len(task_ids) <= _BATCH:
                    # A running task may store its progress again and again.
                    break
        # Of a message that was too damaged to have an id.
        for table in (stored.MESSAGES, *stored.OF_TASKS):
            self._delete(table, "task_id IS NULL")

    def _delete(self, table: stored.Table, condition: str = "true") -> None:
        with statements.transaction(_home(self._admin, table)) as connection:
            deleted = stored.delete(connection, table, self._tag, condition)
        self._count(table.counted_as, deleted)

    def _delete_of(self, task_ids: Sequence[str]) -> None:
        with dead_letters.transactions(self._admin) as (broker, backend):
            homes = {"broker": broker, "results": backend}
            deleted = {
                table.counted_as: stored.delete_of_tasks(homes[table.home], table, self._tag, task_ids)
                for table in stored.OF_TASKS
            }
            failed_chords_sql.forget(backend, task_ids)
            for home, some in stored.BY_IDS.items():
                for statement in some:
                    homes[home].run(statement, list(task_ids))
        for field, number in deleted.items():
            self._count(field, number)

    def _end(self, live: Sequence[stored.LiveMessage]) -> None:
        """As a worker would, so that their callers, their next steps and their chords hear of it."""
        database, app = self._admin.database, _app_with_results(self._admin)
        for batch in _batches(live):
            task_ids, ids = [message.task_id for message in batch], [message.id for message in batch]
            # Before their messages go, since nothing else may lead to their keys.
            self._delete_of(task_ids)
            end_as_revoked(app, database, ids, lambda holder, some: purging.take(database, holder, some))
            if keys := {message.limit_keys for message in batch if message.limit_keys}:
                stored.delete_backlogs(database, sorted(keys))
            waiting = {message.id for message in batch if not message.is_running}
            self._count("waiting", len(waiting - self._seen))
            self._seen |= waiting

    def _free_rate_slots(self) -> None:
        """Only the app's code tells which limits go by this tag. Otherwise a slot goes with its period."""
        database = self._admin.database
        keys, before = flow_keys.limit_keys_of_tag(self._admin.app, self._name, self._value), None
        while (free := stored.free_slots(database, keys)) and (before is None or free < before):
            limits.sweep(database, wake=database.options.notify)
            before = free


def _app_with_results(admin: Admin) -> Any:
    """With only a URL, the results are taken to be in that database, as they are for every other command."""
    if not isinstance(admin.app.backend, DisabledBackend):
        return admin.app
    app = Celery(set_as_current=False)
    app.backend_cls = app.conf.broker_write_url = admin.app.conf.broker_write_url
    app.conf.broker_transport_options = admin.app.conf.broker_transport_options
    return app
