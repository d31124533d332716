"""The patches that let tasks join the caller's transaction.

The first ``publish_on`` applies them, and so does the Django app.
"""

from typing import Any

from celery_workhorse.db import caller_transaction
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.db.url import SCHEME
from celery_workhorse.message import TaskMessage
from celery_workhorse.patches import conditions, patching, producers
from celery_workhorse.patches.patching import Patch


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


PATCHES = [
    Patch(
        targets=["kombu.messaging:Producer.publish"],
        how=patching.wrap,
        use=refuse_other_brokers,
        when=conditions.caller_transaction_possible,
        reason="A task for another broker cannot join the transaction, and must not leave it unnoticed.",
        test="contrib/test_transactions.py::test_redis_is_refused_rather_than_published_to",
    ),
    Patch(
        targets=["celery.app.task:Task.retry", "celery.app.task:Task.replace"],
        how=patching.wrap,
        use=outside_the_transaction,
        when=conditions.caller_transaction_possible,
        reason="Both publish and then raise, which rolls the transaction back and would lose the task.",
        test="contrib/test_transactions.py::test_a_task_that_rolls_back_around_its_own_follow_up_still_ends",
    ),
    producers.PATCH,
]


def install() -> None:
    patching.install(PATCHES)
