"""Refuses, in its caller, a call that a worker could not run or end."""

from collections.abc import Mapping
from typing import Any

from celery_workhorse.broker import fields
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.message import TaskMessage
from celery_workhorse.task import async_functions
from celery_workhorse.task.registry import database_of


def check(task: Any, producer: Any, name: str, unsent: TaskMessage, options: Mapping[str, Any]) -> None:
    """``task`` is None if this process lacks it."""
    if task is not None:
        async_functions.check(type(task))
    headers, embedded = unsent.fields, unsent.parts[2]
    if own := options.get("headers"):
        headers = {**headers, **own}
    fault = fields.fault_in_headers(headers) or (
        any(embedded.values()) and fields.fault_in_signatures(embedded)
    )
    # Another broker may well take it.
    if fault and database_of(producer.connection):
        raise ConfigurationError(f"A call of {name!s:.200} was not sent. {fault}.")
