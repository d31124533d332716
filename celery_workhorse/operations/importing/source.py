"""What an import asks of the old broker."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol
from uuid import UUID

from celery_workhorse.operations.importing.report import Tally
from celery_workhorse.operations.verdict import Meter

# A batch is one transaction, and all that an import holds in memory.
BATCH_MESSAGES = 1000
BATCH_BYTES = 8 * 1024 * 1024


class SourceMessage(NamedTuple):
    # The source's own name for it within the batch.
    tag: int
    queue: str
    # The same whenever the source offers this message again.
    fingerprint: UUID
    # False if no earlier import can have had it.
    may_be_duplicate: bool
    # As ``transport.envelope.pack`` takes it. None if it cannot be read.
    content: dict[str, Any] | None
    # Why it must stay at the source, if the source knows a reason.
    obstacle: str | None = None


class Source(Protocol):
    """A message that it has handed out reaches no old worker, until it is put back or the import dies."""

    # The value of ``priority_order`` under which its priorities mean what they did.
    priority_order: str

    def preview(self, tally: Tally, meter: Meter) -> Iterator[list[SourceMessage]]:
        """For a dry run. It counts in the tally what it cannot read without a change."""

    def prepare(self, tally: Tally, meter: Meter) -> int:
        """Returns the number of messages to take. Those that arrive later are for the next import."""

    def take(self) -> list[SourceMessage] | None:
        """The next batch, or None at the end."""

    def put_back(self, messages: Sequence[SourceMessage]) -> None:
        """These messages of the batch stay at the source."""

    def remove(self) -> None:
        """The rest of the batch has been committed here."""


def queues_of(app: Any) -> list[str]:
    """The queues that an app's settings and tasks name. A router function can add others."""
    app.loader.import_default_modules()
    routes = app.conf.task_routes or ()
    tables = [routes] if isinstance(routes, dict | str) or callable(routes) else routes
    entries = [pair for table in tables if isinstance(table, list | tuple) for pair in table]
    targets = [
        *(target for table in tables if isinstance(table, dict) for target in table.values()),
        *(pair[1] for pair in entries if isinstance(pair, list | tuple)),
        *(entry.get("options") or {} for entry in app.conf.beat_schedule.values()),
        *(getattr(task, "queue", None) for task in app.tasks.values()),
    ]
    queues = (target.get("queue") if isinstance(target, dict) else target for target in targets)
    return sorted({*app.amqp.queues, *(str(getattr(queue, "name", queue)) for queue in queues if queue)})
