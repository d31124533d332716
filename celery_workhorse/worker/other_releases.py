"""Sets aside a call that its producer's function took and this worker's does not."""

import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Iterator
from typing import Any

from celery_workhorse.broker.message import Message
from celery_workhorse.broker.outcomes import Event
from celery_workhorse.contracts import call_shapes, signatures
from celery_workhorse.contracts.call_shapes import KINDS, OTHER_KEYWORDS, SHAPE, Lack
from celery_workhorse.contracts.errors import ContractUnavailableError, WorkhorseError
from celery_workhorse.contracts.headers import VERSION
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.db import contracts, needs, pauses, task_parameters
from celery_workhorse.db.database import Database
from celery_workhorse.db.needs import Need
from celery_workhorse.encryption.messages import content_of
from celery_workhorse.message import TaskMessage, UndecodableError
from celery_workhorse.task import previous_names
from celery_workhorse.task.call_shapes import function_of, keywords_of, lack_of, target_of
from celery_workhorse.task.decryption import decrypted
from celery_workhorse.task.registry import DECLARED
from celery_workhorse.worker import dead_letters

logger = logging.getLogger(__name__)


def record_parameters(database: Database, app: Any) -> None:
    """For the next deploy's gate."""
    recorded = {}
    for name, task in app.tasks.items():
        contract = getattr(task, DECLARED, None)
        if not name.startswith("celery."):
            recorded[name] = function_of(task, contract and contract.last).parameters
    task_parameters.record(database, {name: text for name, text in recorded.items() if text})


def record_previous_names(database: Database, app: Any) -> None:
    """For pauses, which go by a message's name. That holds for tasks without a contract too."""
    for task in set(previous_names.renamed_tasks(app).values()):
        names = previous_names.names_of(task)
        contracts.store_previous_names(database, task.name, names)
        pauses.add_names(database, [task.name, *names])


def needs_met_by(name: str, task: Any) -> Iterator[Need]:
    """A need is met if the worker would not hand the message back for it."""
    contract = getattr(task, DECLARED, None)
    if contract is not None:
        # A contract judges every call but those of its last version, which go to the function as they are.
        for version in (None, *contract.names[:-1]):
            yield from (_need(name, version, Lack(kind)) for kind in KINDS)
    last = None if contract is None else contract.last
    if (function := function_of(task, last)).parameters and not name.startswith("celery."):
        yield from (_need(name, last, one) for one in call_shapes.offered(function))
        yield from (_need(name, last, one).excepted() for one in call_shapes.exceptions(function))


def _need(name: str, version: Any, lack: Lack) -> Need:
    return needs.of_function(
        lack.kind, name if version is None else f"version {version} of {name}", lack.name
    )


def takes_over(consumer: Any, message: Message, met: Collection[Need], limit_seconds: float) -> bool:
    """Whether the message has been blocked or ended here, and so must not be handed to its task."""
    headers = message.headers or {}
    if SHAPE not in headers:
        return False
    read_call: Callable[[], Call | None] = functools.partial(_call_in, consumer.app, message)
    name, version = headers.get("task"), headers.get(VERSION)
    is_map = name in signatures.MAPS
    try:
        if is_map and (call := read_call()):
            name, version = target_of(str(name), version, call.kwargs)
        # By index, which also finds a task by an earlier name.
        task = consumer.app.tasks[name]
    except (LookupError, TypeError, WorkhorseError):
        return False
    shape = call_shapes.read(headers[SHAPE], version)
    lack = shape and lack_of(task, shape, version, (lambda: None) if is_map else read_call)
    if shape is None or lack is None:
        return False
    need = _need(str(name), version if getattr(task, DECLARED, None) else None, lack)
    # Otherwise the verdict depends on more than the header.
    is_alike = not (is_map or OTHER_KEYWORDS in shape.keywords or lack.kind == call_shapes.MODEL)
    if not need.is_among(met) and message.defer(need, limit_seconds, alike=is_alike and headers[SHAPE]):
        level = logging.DEBUG if message.row.deferrals else logging.WARNING
        logger.log(level, "%s[%s] %s; deferred for a worker that takes it.", name, headers.get("id"), need)
        return True
    if message.is_revoked or message.row.expired or _fails_by_itself(task, shape, lack, read_call):
        return False
    error = _refusal(str(name), version, lack, need)
    dead_letters.fail_and_dead_letter(consumer, message, Event.RAISED, error)
    return True


def _fails_by_itself(task: Any, shape: call_shapes.Shape, lack: Lack, read_call: Any) -> bool:
    """Then the task gets its turn, since a decorator may supply what seems to be lacking."""
    if lack.kind == call_shapes.CONTRACT:
        return False
    if lack.kind == call_shapes.MODEL or getattr(task, DECLARED, None):
        return True
    return call_shapes.would_raise(function_of(task).parameters, shape, keywords_of(shape, read_call))


def _refusal(name: str, version: Any, lack: Lack, need: Need) -> Exception:
    if lack.kind == call_shapes.CONTRACT:
        return ContractUnavailableError(name, version, "The task has no contract in this worker's release.")
    return TypeError(f"{name}() would get an argument in another parameter than was meant: the call {need}")


def _call_in(app: Any, message: Message) -> Call | None:
    """None if it cannot be read, which is reported in its turn."""
    with contextlib.suppress(UndecodableError, WorkhorseError):
        call, _ = content_of(message.headers["task"], TaskMessage.received(message))
        if isinstance(call.args, list | tuple) and isinstance(call.kwargs, dict):
            with contextlib.suppress(WorkhorseError):
                return decrypted(app, call, str(message.headers.get("id")))
            return call
    return None
