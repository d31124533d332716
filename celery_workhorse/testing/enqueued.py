"""A task's message, read back."""

import dataclasses
from datetime import datetime
from typing import Any

from celery_workhorse.contracts.binding import BindingError, Function, bind
from celery_workhorse.contracts.errors import VersionName, WorkhorseError
from celery_workhorse.encryption.messages import content_of
from celery_workhorse.message import TaskMessage, plain_type
from celery_workhorse.task import flow_keys
from celery_workhorse.task.decryption import decrypted
from celery_workhorse.task.flow_control import FLOW_CONTROL
from celery_workhorse.testing.sql import Waiting


@dataclasses.dataclass(frozen=True)
class Enqueued:
    """``payload`` has the real arguments by name. Positional ones that nothing names are under ``"*"``.

    A call that ``current=`` or a pin has downgraded has the older version's arguments.
    """

    task: str
    id: str
    version: VersionName | None
    payload: dict[str, Any]
    queue: str
    eta: datetime | None


def _message_of(row: Waiting) -> TaskMessage:
    # The test has written the message itself, so any serializer is accepted.
    content_type = plain_type(TaskMessage.stored(row.envelope).envelope["content_type"])
    return TaskMessage.stored(row.envelope, row.body, {content_type})


def limit_keys(app: Any, row: Waiting) -> str | None:
    """As the first worker would work them out, for a message whose producer lacked the task's code."""
    flow = getattr(app.tasks.get(row.task), FLOW_CONTROL, None)
    if flow is None or not flow.limits:
        return None
    try:
        payload = flow_keys.payload_of(app, flow, content_of(row.task, _message_of(row)).call, row.task_id)
        return flow_keys.joined(flow_keys.limit_keys(app, flow, payload))
    except (WorkhorseError, BindingError):
        return flow_keys.joined(flow_keys.limit_keys(app, flow, None))


def read(app: Any, row: Waiting) -> Enqueued:
    message = _message_of(row)
    headers, args, kwargs, *_ = decrypted(app, content_of(row.task, message).call, row.task_id)
    parameters = headers.parameters
    if parameters is None and row.task in app.tasks:
        parameters = Function(app.tasks[row.task].run).parameters
    try:
        payload = bind(parameters, args, kwargs)
    except BindingError:
        payload = {"*": list(args), **kwargs}
    return Enqueued(row.task, row.task_id, headers.version, payload, row.queue, message.time("eta"))
