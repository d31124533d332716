"""The AMQP-shaped methods that Kombu's producers, consumers and entities call."""

import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from amqp.protocol import queue_declare_ok_t
from kombu.exceptions import ChannelError
from kombu.transport import base

from celery_workhorse.broker import destinations, publishing
from celery_workhorse.broker.claim_loop import CLAIM_LIMIT
from celery_workhorse.broker.message import Message
from celery_workhorse.broker.outcomes import Event
from celery_workhorse.broker.session import Session
from celery_workhorse.broker.subscription import Subscription
from celery_workhorse.db import claims, purging, routing
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConfigurationError

EXCHANGE_TYPES = frozenset({"direct", "topic", "fanout"})

# Each ends the waiting tasks of a queue, and returns their number. That takes an app, which this layer lacks.
purge_handlers: list[Callable[[Database, str], int]] = []


class Channel(base.StdChannel):
    def __init__(self, session: Session) -> None:
        self.connection = session
        self.prefetch_count = 0
        self.unacked: dict[int, Message] = {}
        # Kombu registers on_return callbacks here. An unroutable task becomes a dead letter instead.
        self.events: defaultdict[str, set[Any]] = defaultdict(set)
        self.database = session.database
        self._subscriptions: dict[str, Subscription] = {}
        session.channels.append(self)

    def close(self) -> None:
        session = self.connection
        if session.is_live and self in session.channels:
            session.channels.remove(self)
            for tag in list(self._subscriptions):
                self.basic_cancel(tag)
            # A worker closes its channels while tasks still run; its lease sees to those.
            if session.profile.tasks is None:
                self.basic_recover()

    def exchange_declare(self, exchange: str, type: str = "direct", passive: bool = False, **_: Any) -> None:
        if passive:
            if not routing.has_exchange(self.database, exchange):
                raise _not_found("exchange", exchange)
        elif (type or "direct") in EXCHANGE_TYPES:
            self._declare(routing.declare_exchange, exchange, type or "direct")
        else:
            raise ConfigurationError(
                f"The exchange {exchange!r} has the type {type!r}. This broker has direct, topic and fanout."
            )

    def exchange_delete(self, exchange: str, **_: Any) -> None:
        routing.delete_exchange(self.database, exchange)

    def prepare_queue_arguments(self, arguments: Mapping[str, Any], **options: Any) -> Any:
        return base.to_rabbitmq_queue_arguments(arguments, **options)

    def queue_declare(
        self,
        queue: str = "",
        passive: bool = False,
        exclusive: bool = False,
        auto_delete: bool = False,
        arguments: Mapping[str, Any] | None = None,
        **_: Any,
    ) -> Any:
        if passive:
            exists, messages, consumers = routing.inspect_queue(self.database, queue)
            if not (exists or messages):
                raise _not_found("queue", queue)
            return queue_declare_ok_t(queue, messages, consumers)
        queue = queue or f"amq.gen-{uuid.uuid4()}"
        ttl_ms, expires_ms = ((arguments or {}).get(name) for name in ("x-message-ttl", "x-expires"))
        declared = self.connection.declarations[queue]
        declared.auto_delete = auto_delete or exclusive
        declared.message_ttl = None if ttl_ms is None else ttl_ms / 1000
        if declared.auto_delete or expires_ms is not None:
            # A consumer counts as present for as long as its lease, or its poll, would.
            options = self.database.options
            declared.idle_limit = max(
                (expires_ms or 0) / 1000, options.lease_seconds, 3 * options.poll_seconds
            )
        ready = self._declare(routing.declare_queue, queue, declared.message_ttl, declared.idle_limit)
        return queue_declare_ok_t(queue, ready, 0)

    def queue_bind(self, queue: str, exchange: str = "", routing_key: str = "", **_: Any) -> None:
        if exchange:
            self.connection.declarations[queue].bindings.add((exchange, routing_key or ""))
            self._declare(routing.bind, queue, exchange, routing_key or "")

    def _declare(self, statement: Callable[..., Any], *arguments: Any) -> Any:
        return destinations.retry_until_reachable(self.database, lambda: statement(self.database, *arguments))

    def queue_unbind(self, queue: str, exchange: str = "", routing_key: str = "", **_: Any) -> None:
        self.connection.declarations[queue].bindings.discard((exchange, routing_key or ""))
        routing.unbind(self.database, queue, exchange, routing_key or "")

    def queue_purge(self, queue: str, **_: Any) -> int:
        deleted = purging.delete_other_messages(self.database, queue)
        return deleted + sum(end_tasks(self.database, queue) for end_tasks in purge_handlers)

    def queue_delete(self, queue: str, if_unused: bool = False, if_empty: bool = False, **_: Any) -> int:
        if if_unused or if_empty:
            _exists, messages, consumers = routing.inspect_queue(self.database, queue)
            if (if_empty and messages) or (if_unused and consumers):
                return 0
        self.connection.declarations.pop(queue, None)
        routing.delete_queue(self.database, queue)
        return self.queue_purge(queue)

    def get_bindings(self) -> list[dict[str, str]]:
        return [
            {"destination": queue, "source": exchange, "routing_key": routing_key}
            for queue, exchange, routing_key in routing.bindings(self.database)
        ]

    def prepare_message(
        self,
        body: bytes | str,
        priority: int | None = None,
        content_type: str | None = None,
        content_encoding: str | None = None,
        headers: Mapping[str, Any] | None = None,
        properties: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        # The same dict, not a copy: Kombu edits reply_to in it after this call.
        properties = {} if properties is None else properties
        properties["priority"] = priority or 0
        return {
            "body": body,
            "content_type": content_type,
            "content_encoding": content_encoding,
            "headers": headers or {},
            "properties": properties,
        }

    def basic_publish(
        self, message: Mapping[str, Any], exchange: str = "", routing_key: str = "", **_: Any
    ) -> None:
        publishing.publish(self.database, message, exchange or "", routing_key or "")

    def create_publish_batch(self, max_size: int) -> publishing.ProducerBatch:
        return publishing.ProducerBatch(self, self.database, max_size)

    def basic_qos(self, prefetch_size: int = 0, prefetch_count: int = 0, apply_global: bool = False) -> None:
        self.prefetch_count = prefetch_count
        self.wake()

    @property
    def room(self) -> int:
        return self.prefetch_count - len(self.unacked) if self.prefetch_count else CLAIM_LIMIT

    def basic_consume(
        self,
        queue: str,
        no_ack: bool,
        callback: Callable[[Message], object],
        consumer_tag: str = "",
        nowait: bool = False,
        **_: Any,
    ) -> str:
        session = self.connection
        tag = consumer_tag or str(uuid.uuid4())
        # A no_ack message is gone once it is read, so a lasting queue gives up only what is asked for.
        single = session.declarations[queue].idle_limit is None if no_ack else session.profile.one_at_a_time
        self._subscriptions[tag] = Subscription(
            queue, self, tag, callback, bool(no_ack), 1 if single else CLAIM_LIMIT
        )
        session.subscribe(self._subscriptions[tag], more_follow=nowait)
        return tag

    def basic_cancel(self, consumer_tag: str, **_: Any) -> None:
        if subscription := self._subscriptions.pop(consumer_tag, None):
            self.connection.unsubscribe(subscription)

    def basic_get(self, queue: str, no_ack: bool = False, **_: Any) -> Message | None:
        lease = None if no_ack else self.connection.hold_lease()
        if lease:
            lease.write_endings(self.database)
        # It makes the scheduled messages ready that are due.
        self.database.run("SELECT FROM workhorse.peek($1, NULL)", [queue])
        while rows := self._claim_one(queue, lease.id if lease else None):
            if message := self.connection.admit(self, queue, rows[0], no_ack, ""):
                return message
        return None

    def _claim_one(self, queue: str, holder: str | None) -> list[claims.Claimed]:
        database, low_first = self.database, self.database.options.priority_order == "low_first"
        rows = claims.claim(database, claims.ready(holder, queue, 1, low_first=low_first))
        if rows or holder is None or self.connection.profile.tasks is None:
            return rows
        return claims.claim_limited(database, claims.limited(holder, queue, 1, low_first=low_first))

    def basic_ack(self, delivery_tag: int, multiple: bool = False) -> None:
        tags = list(self.unacked) if multiple and delivery_tag in self.unacked else [delivery_tag]
        for tag in tags[: tags.index(delivery_tag) + 1]:
            if message := self.unacked.get(tag):
                message.end_plainly(Event.IGNORED)

    def basic_reject(self, delivery_tag: int, requeue: bool = False) -> None:
        if message := self.unacked.get(delivery_tag):
            if requeue:
                message.hand_back()
            else:
                message.end_plainly(Event.REJECTED)

    def basic_recover(self, requeue: bool = True) -> None:
        self.hand_back(list(self.unacked.values()))

    def hand_back(self, messages: Iterable[Message], *, lost: bool = False, unstarted: bool = False) -> None:
        ids = [message.row.id for message in messages if message.lease]
        # Before the release, after which another thread can claim the same ids for this channel.
        for message_id in ids:
            self.unacked.pop(message_id, None)
        if lease := self.connection.lease:
            lease.release(ids, lost=lost, unstarted=unstarted)
        self.wake()

    def settled(self, message_id: int) -> None:
        self.unacked.pop(message_id, None)
        self.wake()

    def wake(self) -> None:
        if self.connection.waker:
            self.connection.waker.wake_from_elsewhere()


def _not_found(kind: str, name: str) -> Exception:
    error: Exception = ChannelError(
        f"NOT_FOUND - no {kind} {name!r}", (50, 10), f"Channel.{kind}_declare", "404"
    )
    return error
