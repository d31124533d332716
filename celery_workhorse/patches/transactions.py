"""The patches that let tasks join the caller's transaction.

The first ``publish_on`` applies them, and so does the Django app.
"""

from typing import Any

from celery_workhorse.db import caller_transaction, uncommitted
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.db.url import SCHEME
from celery_workhorse.message import TaskMessage
from celery_workhorse.patches import conditions, patching, producers
from celery_workhorse.patches.patching import Patch


def publish_in_transaction(original: Any, producer: Any, body: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps ``Producer.publish``. Celery would swallow the error of a ``before_task_publish`` receiver."""
    fields = TaskMessage.unsent(kwargs.get("headers"), body).fields
    caller = caller_transaction.caller_connection() if "id" in fields else None
    if caller is None:
        return original(producer, body, *args, **kwargs)
    driver = producer.connection.transport.driver_type
    if f"{driver}://" != SCHEME:
        raise ConfigurationError(
            f"The broker is {driver}, so no task can be a part of the transaction. Use a {SCHEME} "
            "broker in the same database, or enqueue outside the transaction with `publish_on(None)`."
        )
    uncommitted.announce(caller.connection, str(fields["id"]))
    published = original(producer, body, *args, **kwargs)
    if hasattr(producer, "batch"):
        # From Kombu 5.7 on. A batch that is open around the transaction would write after its commit.
        with producer.batch() as batch:
            batch.flush()
    return published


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
        use=publish_in_transaction,
        when=conditions.caller_transaction_possible,
        reason="A task must not leave the transaction unnoticed, for another broker or in a longer batch.",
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
