"""In a worker's main process: a task runs only if its claim has the slots that this code asks for.

A producer that has the task's code gives each message its keys. This is for all the others: SQL, another
program's ``send_task``, a redrive, and what was sent before a limit was added or its ``by`` was changed.
"""

import logging
from collections.abc import Callable
from typing import Any

from celery_workhorse.db.limits import ID_LENGTH
from celery_workhorse.message import TaskMessage
from celery_workhorse.protocols import LimitableMessage
from celery_workhorse.task import flow_keys
from celery_workhorse.task.flow_control import FLOW_CONTROL, FlowControl, needs_our_broker, options_of
from celery_workhorse.task.redacted_output import fields_of_message
from celery_workhorse.task.registry import database_of

logger = logging.getLogger(__name__)


def within_limits(task: Any, consumer: Any, handle: Callable[..., Any]) -> Callable[..., Any]:
    flow: FlowControl | None = getattr(task, FLOW_CONTROL, None)
    if flow is not None and database_of(consumer.connection) is None:
        raise needs_our_broker(task.name, options_of(flow))
    if flow is None or not flow.limits:
        return handle

    def handle_or_block(message: LimitableMessage, *args: Any, **kwargs: Any) -> Any:
        if message.will_run and (keys := _missing_keys(task.app, flow, message)):
            return message.block_on_limits(keys)
        return handle(message, *args, **kwargs)

    return handle_or_block


def _missing_keys(app: Any, flow: FlowControl, message: LimitableMessage) -> str | None:
    """All of the message's keys, if its claim lacks one."""
    held = message.slot_keys
    has_every_limit = {key[:ID_LENGTH] for key in held}.issuperset(one.limit.id for one in flow.limits)
    received = TaskMessage.received(message)
    try:
        payload = None
        if any(one.by for one in flow.limits):
            call = flow_keys.call_in(flow.task, received, fields_of_message(message))
            if has_every_limit and (call.encrypted or flow_keys.needs_migration(app, call)):
                # Decrypting and migrating are for the process that runs the task, where that can be helped.
                return None
            payload = flow_keys.payload_of(app, flow, call, str(received.fields.get("id")))
        keys = flow_keys.limit_keys(app, flow, payload)
    except Exception as error:
        if has_every_limit:
            return None
        # It will most likely fail as it starts, but it must not get past its limits if it does not.
        logger.warning(
            "No key can be made of %s[%s] (%s), so it shares its limits with all such calls.",
            flow.task,
            received.fields.get("id"),
            type(error).__name__,
        )
        keys = flow_keys.limit_keys(app, flow, None)
    return None if all(any(key in held for key in some) for some in keys) else flow_keys.joined(keys)
