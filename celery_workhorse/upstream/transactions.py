"""What Celery and Kombu must do differently once tasks can join the caller's transaction."""

import weakref
from typing import Any

from kombu.pools import ProducerPool

from celery_workhorse.message import TaskMessage
from celery_workhorse.store import caller_transaction
from celery_workhorse.store.errors import ConfigurationError
from celery_workhorse.store.url import SCHEME

# More than a process has connections. A producer is made only when it is first needed, and has no socket.
MOST_WAITING_ENQUEUES = 1000

# For each of Kombu's pools, the larger one that stands in for it.
_larger_pools: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def refuse_other_brokers(original: Any, producer: Any, body: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps ``Producer.publish``. Celery would swallow the error of a ``before_task_publish`` receiver."""
    if "id" in TaskMessage.unsent(kwargs.get("headers"), body).fields:
        driver = producer.connection.transport.driver_type
        if f"{driver}://" != SCHEME and caller_transaction.caller_connection():
            raise ConfigurationError(
                f"The broker is {driver}, so no task can be a part of the transaction. Use a {SCHEME} "
                "broker in the same database, or enqueue outside the transaction with `publish_on(None)`."
            )
    return original(producer, body, *args, **kwargs)


def outside_the_transaction(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    token = caller_transaction.chosen_source.set(lambda: None)
    try:
        return original(*args, **kwargs)
    finally:
        caller_transaction.chosen_source.reset(token)


def producer_without_waiting(original: Any, app: Any, producer: Any = None) -> Any:
    """Wraps ``Celery.producer_or_acquire``.

    An enqueue keeps its producer while it waits for another transaction or for the event loop. If ten did,
    Kombu's pool would be empty, and an enqueue by that transaction or on that loop would wait for ever.
    """
    if producer is not None:
        return original(app, producer)
    usual = app.producer_pool
    if usual not in _larger_pools:
        broker = usual.connections.connection
        if f"{broker.transport.driver_type}://" != SCHEME:
            return original(app)
        _larger_pools[usual] = ProducerPool(broker.Pool(MOST_WAITING_ENQUEUES), limit=MOST_WAITING_ENQUEUES)
    return _larger_pools[usual].acquire(block=True)
