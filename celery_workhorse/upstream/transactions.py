"""What Celery and Kombu must do differently once tasks can join the caller's transaction."""

import functools
from typing import Any

from celery.app.task import Task
from kombu import Producer

from celery_workhorse.store import caller_transaction
from celery_workhorse.store.errors import ConfigurationError
from celery_workhorse.store.url import SCHEME


@functools.cache
def install() -> None:
    _refuse_other_brokers()
    # Both publish and then raise, which rolls the transaction back: the task would never run again.
    Task.retry = _outside_the_transaction(Task.retry)
    Task.replace = _outside_the_transaction(Task.replace)


def _refuse_other_brokers() -> None:
    """Not ``before_task_publish``: Celery swallows what its handlers raise."""
    original = Producer.publish

    @functools.wraps(original)
    def publish(self: Any, body: Any, *args: Any, **kwargs: Any) -> Any:
        # Protocol 1 names the task in the body.
        if _names_a_task(kwargs.get("headers")) or _names_a_task(body):
            driver = self.connection.transport.driver_type
            if f"{driver}://" != SCHEME and caller_transaction.caller_connection():
                raise ConfigurationError(
                    f"The broker is {driver}, so no task can be a part of the transaction. Use a {SCHEME} "
                    "broker in the same database, or enqueue outside the transaction with `publish_on(None)`."
                )
        return original(self, body, *args, **kwargs)

    Producer.publish = publish


def _names_a_task(fields: object) -> bool:
    return isinstance(fields, dict) and "task" in fields and "id" in fields


def _outside_the_transaction(method: Any) -> Any:
    @functools.wraps(method)
    def outside(*args: Any, **kwargs: Any) -> Any:
        token = caller_transaction.chosen_source.set(lambda: None)
        try:
            return method(*args, **kwargs)
        finally:
            caller_transaction.chosen_source.reset(token)

    return outside
