"""``Broker``: an app on a test database, through the same code as in production."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

from celery_workhorse.db import caller_transaction, outages
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.db.options import Options
from celery_workhorse.task.registry import ContractRegistry
from celery_workhorse.testing import enqueued
from celery_workhorse.testing import sql as stored
from celery_workhorse.testing.enqueued import Enqueued
from celery_workhorse.testing.failures import Failures
from celery_workhorse.upstream import embedding
from celery_workhorse.worker.checkpoints import Checkpoints
from celery_workhorse.worker.consumer import Consumer

# Celery lets these outrank every setting. They also keep other apps and child processes off the real broker.
_VARIABLES = (
    "CELERY_BROKER_URL",
    "CELERY_BROKER_READ_URL",
    "CELERY_BROKER_WRITE_URL",
    "CELERY_RESULT_BACKEND",
)

# Not the app's own schema, so that a URL that is wrong by mistake cannot empty a real queue.
_SCHEMA = "workhorse_test"


@contextlib.contextmanager
def _shutdown_after_checkpoint() -> Iterator[None]:
    """Not before it: inside ``publish_on``, the checkpoint that stops a task is rolled back."""
    save = Checkpoints.save

    def save_and_shut_down(checkpoints: Checkpoints, arguments: dict[str, Any]) -> None:
        save(checkpoints, arguments)
        outages.set_stopping(bool(checkpoints.last and checkpoints.last.is_progress))

    try:
        with mock.patch.object(Checkpoints, "save", save_and_shut_down):
            yield
    finally:
        outages.set_stopping(False)


class Broker:
    """Inside its ``with`` block, the app's broker and result backend are an empty schema at ``url``."""

    def __init__(self, app: Any, url: str) -> None:
        self.app = embedding.real_app(app)
        self.url = url
        self._options = {**(self.app.conf.broker_transport_options or {}), "schema": _SCHEMA}
        self._database = Database.at(url, Options.parse(self._options))
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> "Broker":
        stored.empty_database(self._database)
        settings = {
            "broker_transport_options": self._options,
            "broker_use_ssl": False,
            # A listener's connection would outlast the test.
            "result_backend_transport_options": {"notify": False},
            "task_always_eager": False,
        }
        if self.app.conf.get("workhorse_history") == "off":
            # The history is the one record of a failure that leaves no dead letter and no result.
            settings["workhorse_history"] = "no_arguments"
        with contextlib.ExitStack() as cleanup:
            # A test database cannot be dropped while it has connections.
            cleanup.callback(Database.close_all)
            cleanup.callback(ContractRegistry.reset, self.app)
            cleanup.enter_context(mock.patch.dict(os.environ, dict.fromkeys(_VARIABLES, self.url)))
            cleanup.enter_context(embedding.reconfigured(self.app, settings))
            ContractRegistry.reset(self.app)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def enqueued(self, task: Any = None, /, **payload: Any) -> list[Enqueued]:
        """The tasks that wait, oldest first: all, or those of a task (or name) that have these arguments."""
        name = getattr(task, "name", task)
        if task is not None and not isinstance(name, str):
            # It would match nothing, and so assert_not_enqueued would always pass.
            raise ConfigurationError(f"Pass a task or its name, not {task!r}.")
        rows = [row for row in stored.read(self._database) if name in (None, row.task)]
        calls = [enqueued.read(self.app, row) for row in rows]
        return [call for call in calls if payload.items() <= call.payload.items()]

    def assert_enqueued(self, task: Any, /, **payload: Any) -> Enqueued:
        """Exactly one such task waits. Returns it."""
        __tracebackhide__ = True
        return self._expect(1, task, payload)[0]

    def assert_not_enqueued(self, task: Any, /, **payload: Any) -> None:
        __tracebackhide__ = True
        self._expect(0, task, payload)

    def _expect(self, count: int, task: Any, payload: dict[str, Any]) -> list[Enqueued]:
        __tracebackhide__ = True
        found = self.enqueued(task, **payload)
        if len(found) != count:
            every = "".join(f"\n  {call.task} {call.payload}" for call in self.enqueued()) or " nothing"
            raise AssertionError(
                f"Expected {count} of {getattr(task, 'name', task)}{f' with {payload}' if payload else ''}, "
                f"found {len(found)}. Enqueued:{every}"
            )
        return found

    def startable(self) -> list[Enqueued]:
        """The waiting tasks that could all run at this moment, given enough workers. It runs none of them.

        That leaves out those which are due later, and those which a limit holds back.
        """
        self._require_no_transaction("startable")
        with embedding.inline_worker(self.app, Consumer) as (channel, _):
            # A worker's lease is what puts its limits in force.
            channel.connection.hold_lease()
            rows = stored.startable(self._database, lambda row: enqueued.limit_keys(self.app, row))
            return [enqueued.read(self.app, row) for row in rows]

    def _require_no_transaction(self, method: str) -> None:
        __tracebackhide__ = True
        if caller_transaction.caller_connection():
            raise ConfigurationError(
                f"No worker sees a task before its transaction commits, so call {method}() after the block. "
                "In Django, use TransactionTestCase, or pytest-django's transactional_db."
            )

    def drain(
        self,
        *,
        scheduled: bool = True,
        allow_failures: bool = False,
        interrupt: bool = False,
        limit: int = 1000,
    ) -> list[Enqueued]:
        """Run what waits, and what that enqueues, in this thread. Returns what was delivered, in order.

        With ``scheduled``, tasks that are due later or wait for a rate run too, in their turn and at once.
        With ``interrupt``, a shutdown follows each checkpoint that changes a call. So the task stops at its
        next one, and is delivered again.
        """
        __tracebackhide__ = True
        self._require_no_transaction("drain")
        self.app.loader.import_default_modules()
        failures = Failures(self._database)
        delivered: list[Enqueued] = []
        with failures.noting_errors(), embedding.inline_worker(self.app, Consumer) as (channel, run):
            while queue := stored.make_next_ready(self._database, scheduled=scheduled):
                if len(delivered) >= limit:
                    raise AssertionError(
                        f"{limit} tasks have run, and more are waiting. If one enqueues itself for later, "
                        "pass scheduled=False; otherwise raise limit."
                    )
                if message := channel.basic_get(queue):
                    row = stored.Waiting(
                        str(message.row.task_id),
                        str(message.row.task),
                        queue,
                        message.row.envelope,
                        message.row.body,
                    )
                    delivered.append(enqueued.read(self.app, row))
                    with _shutdown_after_checkpoint() if interrupt else contextlib.nullcontext():
                        run(message)
                    if message.was_put_back:
                        delivered.pop()
                    # Until its ending is written, it holds the slots that the next task may wait for.
                    message.lease.write_endings(self._database)
        if not allow_failures and (described := failures.described()):
            raise AssertionError("\n".join(described))
        return delivered
