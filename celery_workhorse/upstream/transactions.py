"""What Celery and Kombu must do differently once tasks can join the caller's transaction."""

from typing import Any

from celery_workhorse.db import caller_transaction
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.db.url import SCHEME
from celery_workhorse.message import TaskMessage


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
