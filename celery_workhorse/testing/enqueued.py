"""A task's message, read back."""

import dataclasses
from datetime import datetime
from typing import Any

import kombu

from celery_workhorse.contracts.binding import BindingError, Function, bind
from celery_workhorse.contracts.errors import VersionName
from celery_workhorse.contracts.headers import ContractHeaders
from celery_workhorse.store.testing import Waiting
from celery_workhorse.transport import envelope


@dataclasses.dataclass(frozen=True)
class Enqueued:
    """``payload`` has the real arguments by name. Positional ones that nothing names are under ``"*"``."""

    task: str
    id: str
    version: VersionName | None
    payload: dict[str, Any]
    queue: str
    eta: datetime | None


def read(app: Any, row: Waiting) -> Enqueued:
    fields = envelope.unpack(row.envelope)
    body = kombu.Message(
        row.body,
        content_type=fields["content_type"],
        content_encoding=fields["content_encoding"],
        headers=fields["headers"],
        # The test has written it itself.
        accept={fields["content_type"]},
    ).decode()
    # Celery's first protocol has everything in the body.
    call = body if isinstance(body, dict) else {**fields["headers"], "args": body[0], "kwargs": body[1]}
    contract_headers = ContractHeaders.read(row.task, call)
    parameters = contract_headers.parameters
    if parameters is None and row.task in app.tasks:
        parameters = Function(app.tasks[row.task].run).parameters
    try:
        payload = bind(parameters, call["args"], call["kwargs"])
    except BindingError:
        payload = {"*": list(call["args"]), **call["kwargs"]}
    eta = datetime.fromisoformat(call["eta"]) if call.get("eta") else None
    return Enqueued(row.task, row.task_id, contract_headers.version, payload, row.queue, eta)
