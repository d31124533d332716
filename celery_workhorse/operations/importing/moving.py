"""Moves batch after batch, so that a kill at any point loses and doubles nothing.

A batch is enqueued together with its receipts, and only then removed from the source. If the source offers a
message again, its receipt shows that it is here already.
"""

import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from celery_workhorse.db import audit
from celery_workhorse.db.connection import Connection
from celery_workhorse.db.publishing import Outgoing
from celery_workhorse.operations import statements
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.importing import old_broker, sql
from celery_workhorse.operations.importing.report import Report, Tally
from celery_workhorse.operations.importing.source import Source, SourceMessage
from celery_workhorse.operations.importing.task_rows import TaskRows
from celery_workhorse.operations.verdict import Meter

_UNSTORABLE = "PostgreSQL cannot hold its name, its id or its ETA."


def import_queues(
    admin: Admin,
    url: str,
    queues: Sequence[str],
    *,
    transport_options: Mapping[str, Any],
    workers_stopped: bool,
    dry_run: bool,
    meter: Meter,
) -> Report:
    # Before the source is touched.
    admin.database.check()
    connecting = old_broker.connect(
        admin.app, url, queues, transport_options, workers_stopped=workers_stopped
    )
    with connecting as (address, source):
        run = _Import(admin, address, source)
        if dry_run:
            run.preview(meter)
        else:
            run.move(meter)
    return run.tally.report(address)


class _Import:
    def __init__(self, admin: Admin, address: str, source: Source) -> None:
        self.tally = Tally()
        self._admin = admin
        self._address = address
        self._source = source
        self._rows = TaskRows(admin)
        self._id = uuid.uuid4()

    def preview(self, meter: Meter) -> None:
        for batch in self._source.preview(self.tally, meter):
            self._count(batch, self._rows.of(batch))

    def move(self, meter: Meter) -> None:
        with meter("Importing", self._source.prepare(self.tally, meter)) as progress:
            while True:
                with statements.transaction(self._admin.database) as connection:
                    # Before the batch is taken, so that no other import moves it and deletes its receipts.
                    sql.lock(connection)
                    if (batch := self._source.take()) is None:
                        sql.delete_receipts(connection, self._id)
                        return
                    self._enqueue(connection, self._not_yet_moved(connection, batch))
                self._source.remove()
                progress(len(batch))

    def _not_yet_moved(self, connection: Connection, batch: list[SourceMessage]) -> list[SourceMessage]:
        suspects = [message.fingerprint for message in batch if message.may_be_duplicate]
        receipts = sql.adopt_receipts(connection, self._id, suspects)
        self.tally.moved_earlier += receipts.total()
        new = []
        for message in batch:
            if message.may_be_duplicate and receipts[message.fingerprint]:
                receipts[message.fingerprint] -= 1
            else:
                new.append(message)
        return new

    def _enqueue(self, connection: Connection, batch: list[SourceMessage]) -> None:
        rows = self._rows.of(batch)
        wake = "always" if self._admin.database.options.notify else None
        written = iter(sql.enqueue(connection, [row for row in rows if not isinstance(row, str)], wake=wake))
        rows = [row if isinstance(row, str) or next(written) else _UNSTORABLE for row in rows]
        moved, left = self._count(batch, rows)
        if left:
            self._source.put_back(left)
        if moved:
            sql.add_receipts(connection, self._id, [message.fingerprint for message in moved])
            queues = Counter(message.queue for message in moved)
            audit.record(connection, self._admin.actor, "import", self._address, queues=queues)

    def _count(
        self, batch: list[SourceMessage], rows: list[Outgoing | str]
    ) -> tuple[list[SourceMessage], list[SourceMessage]]:
        """Returns the messages that have a row, and those that are left."""
        moved, left = [], []
        has_priorities = False
        for message, row in zip(batch, rows, strict=True):
            if isinstance(row, str):
                left.append(message)
                self.tally.leave(message.queue, row, message.content and message.content["headers"].get("id"))
            else:
                moved.append(message)
                self.tally.moved[message.queue] += 1
                has_priorities = has_priorities or row.priority > 0
        order = self._source.priority_order
        if has_priorities and order != (self._admin.database.options.priority_order or "high_first"):
            self.tally.warn(
                "The tasks keep their priority numbers, which this broker now reads in the opposite order. "
                f'Set the transport option priority_order to "{order}" for the workers.'
            )
        return moved, left
