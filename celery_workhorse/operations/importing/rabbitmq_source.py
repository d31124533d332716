"""Takes messages from RabbitMQ.

A message is acknowledged once it is committed here. If the import dies first, RabbitMQ offers it again, and
also those that the import has left.
"""

import contextlib
import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any
from uuid import UUID

import amqp

from celery_workhorse.db.routing import topic_pattern
from celery_workhorse.operations.errors import NotFound
from celery_workhorse.operations.importing.report import Tally
from celery_workhorse.operations.importing.source import BATCH_BYTES, BATCH_MESSAGES, SourceMessage, queues_of
from celery_workhorse.operations.verdict import Meter

# With quorum queues, Celery's ETA tasks pass through these, in this order.
_DELAY_QUEUES = [f"celery_delayed_{level}" for level in reversed(range(28))]
_DELAY_PREFIX = re.compile(r"^(?:(?:[01]\.){28})+")

# The headers in which RabbitMQ counts a message's deliveries and its passages through the delay queues.
_ADDED_BY_BROKER = ("x-death", "x-first-death-", "x-last-death-", "x-delivery-count", "x-acquired-count")

# A queue's count includes messages that expire before they are delivered.
_SILENCE_SECONDS = 5

_CONSUMED = "The queue has a consumer. Stop the old workers, and run this again."
_UNDELIVERED = "RabbitMQ did not deliver it in time. Run this again."
_NO_QUEUE = "Its routing key leads to none of the app's queues, or to several. Give the app with -A."


class RabbitMQSource:
    priority_order = "high_first"

    def __init__(self, app: Any, connection: Any, named: Sequence[str]) -> None:
        self._app = app
        self._connection = connection
        self._named = named
        self._destinations: dict[str, str | None] = {}
        self._unacked: set[int] = set()

    def preview(self, tally: Tally, meter: Meter) -> Iterator[list[SourceMessage]]:
        tally.moved.update(self._waiting(tally))
        tally.warn("RabbitMQ shows no message without delivering it, so a dry run only counts them.")
        return iter(())

    def prepare(self, tally: Tally, meter: Meter) -> int:
        waiting = self._waiting(tally)
        self._batches = self._take_all(tally)
        return sum(waiting.values())

    def take(self) -> list[SourceMessage] | None:
        return next(self._batches, None)

    def put_back(self, messages: Sequence[SourceMessage]) -> None:
        """They return to their places when the channel closes. Until then, no batch meets them again."""
        self._unacked -= {message.tag for message in messages}

    def remove(self) -> None:
        for tag in sorted(self._unacked):
            self._channel.basic_ack(tag)
        self._channel.tx_commit()

    def _inspect(self, queue: str) -> Any:
        """Its numbers of ready messages and of consumers. None if there is no such queue."""
        with contextlib.suppress(amqp.NotFound), self._connection.channel() as channel:
            return channel.queue_declare(queue, passive=True)
        return None

    def _waiting(self, tally: Tally) -> dict[str, int]:
        """Chooses the queues to read, and returns the number of messages in those that have any."""
        wanted = self._named or queues_of(self._app)
        found = {queue: state for queue in (*_DELAY_QUEUES, *wanted) if (state := self._inspect(queue))}
        if missing := [queue for queue in self._named if queue not in found]:
            raise NotFound(f"RabbitMQ has no queue {missing[0]!r} in this virtual host.")
        if not self._named:
            tally.warn(
                "RabbitMQ does not list its queues, so only those that the app names were read. "
                "`rabbitmqctl list_queues` shows whether there are others."
            )
        self._consumed = {queue for queue, state in found.items() if state.consumer_count}
        self._queues = [queue for queue in found if queue not in self._consumed]
        for queue in found.keys() - _DELAY_QUEUES:
            tally.add_queue(queue)
        for queue in sorted(self._consumed):
            # Even with none ready, since the count leaves out those that a consumer holds.
            tally.leave(queue, _CONSUMED, messages=found[queue].message_count)
        return {queue: count for queue in self._queues if (count := found[queue].message_count)}

    def _take_all(self, tally: Tally) -> Iterator[list[SourceMessage]]:
        for queue in self._queues:
            with self._connection.channel() as self._channel:
                self._channel.auto_decode = False
                # Only a commit tells that acknowledgements have arrived.
                self._channel.tx_select()
                remaining, size = self._ready(queue), 1
                while remaining > 0 and (ready := self._ready(queue)):
                    if not (delivered := self._receive(queue, min(size, remaining, ready))):
                        if ready := self._ready(queue):
                            tally.leave(queue, _UNDELIVERED, messages=ready)
                        break
                    remaining -= len(delivered)
                    # RabbitMQ limits a delivery by its number of messages alone.
                    largest = max(len(message.body) for message in delivered) + 1
                    size = max(1, min(BATCH_MESSAGES, 4 * size, BATCH_BYTES // largest))
                    batch = [message for one in delivered if (message := self._message(queue, one))]
                    self._unacked = {message.tag for message in batch}
                    yield batch

    def _ready(self, queue: str) -> int:
        return int(self._channel.queue_declare(queue, passive=True).message_count)

    def _receive(self, queue: str, count: int) -> list[Any]:
        """A consumer for each batch, whose prefetch limit the messages that were put back do not use up."""
        delivered: list[Any] = []
        self._channel.basic_qos(0, count, False)
        tag = self._channel.basic_consume(queue, callback=delivered.append)
        with contextlib.suppress(TimeoutError):
            while len(delivered) < count:
                self._connection.drain_events(timeout=_SILENCE_SECONDS)
        self._channel.basic_cancel(tag)
        return delivered

    def _message(self, read_from: str, delivered: Any) -> SourceMessage | None:
        """None for a delayed message of a queue that was not asked for."""
        properties, delivery = dict(delivered.properties), delivered.delivery_info
        queue = self._destination(delivery["routing_key"]) if read_from in _DELAY_QUEUES else read_from
        if queue and self._named and queue not in self._named:
            return None
        sent = properties.pop("application_headers", None) or {}
        headers = {name: value for name, value in sent.items() if not name.startswith(_ADDED_BY_BROKER)}
        content = {
            "content_type": properties.pop("content_type", None),
            "content_encoding": properties.pop("content_encoding", None),
            "headers": headers,
            "properties": properties,
            "body": bytes(delivered.body or b""),
        }
        # A message has no id of its own, and dead-lettering reorders its headers.
        digest = hashlib.sha256(
            repr((queue, [headers.get(name) for name in ("id", "retries", "eta")])).encode()
        )
        digest.update(content["body"])
        # Leaving a delay queue clears the flag.
        may_be_duplicate = bool(delivery["redelivered"]) or "x-death" in sent
        obstacle = _NO_QUEUE if queue is None else _CONSUMED if queue in self._consumed else None
        return SourceMessage(
            delivery["delivery_tag"],
            queue or read_from,
            UUID(bytes=digest.digest()[:16]),
            may_be_duplicate,
            content,
            obstacle,
        )

    def _destination(self, routing_key: str) -> str | None:
        """The queue that a delayed message is on its way to."""
        key = _DELAY_PREFIX.sub("", routing_key)
        if key not in self._destinations:
            bound = {
                queue.name
                for queue in self._app.amqp.queues.values()
                for binding in queue.bindings or [queue]
                if re.match(topic_pattern(binding.routing_key), f".{key}")
            }
            if not bound and self._inspect(key):
                bound = {key}
            self._destinations[key] = bound.pop() if len(bound) == 1 else None
        return self._destinations[key]
