"""When each patch takes effect. A condition gets the arguments of the call that the patch intercepts.

Most are true for an app that has opted in, and for any task whose message or signature has contract
headers: a worker that lacks the task must still hide the keys that those headers mark.
"""

import logging
from collections.abc import Mapping
from typing import Any

from celery._state import get_current_task
from celery.concurrency.base import BasePool
from celery.concurrency.base import logger as pool_logger
from kombu import Message
from kombu.utils.encoding import safe_repr

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.call_shapes import SHAPE
from celery_workhorse.contracts.definition import Contract
from celery_workhorse.contracts.flow_options import flow_option_of
from celery_workhorse.contracts.headers import ENCRYPTED, LABEL, VERSION
from celery_workhorse.contracts.redaction.calls import WRAPPER_TASKS
from celery_workhorse.db import caller_transaction
from celery_workhorse.db.endings import current_ending
from celery_workhorse.db.url import is_workhorse_url
from celery_workhorse.message import TaskMessage
from celery_workhorse.protocols import is_our_backend
from celery_workhorse.upstream import canvas, observers
from celery_workhorse.upstream.opt_in import (
    DRIVER,
    has_opted_in,
    is_known_to_have_opted_in,
    opts_in_now,
    settings_opt_in,
)
from celery_workhorse.upstream.results import repeated_call


def app(app: Any, /, *_: Any, **__: Any) -> bool:
    return has_opted_in(app)


def owner(owner: Any, /, *_: Any, **__: Any) -> bool:
    """For a method of an object that has an ``app``."""
    return has_opted_in(owner.app)


def sender(*, sender: Any, **_: Any) -> bool:
    """For a signal whose sender has an ``app``."""
    return has_opted_in(sender.app)


def consumer(_step: Any, consumer: Any) -> bool:
    return has_opted_in(consumer.app)


def class_with_contract(cls: Any) -> bool:
    return isinstance(getattr(cls, "contract", None), Contract) or flow_option_of(cls) is not None


def class_of_app(cls: Any) -> bool:
    return is_known_to_have_opted_in(cls._app)


def class_with_tags(cls: Any) -> bool:
    """A ``ContractTask`` checks them itself, once it has read its contract."""
    if getattr(cls, "tags", None) is None or hasattr(cls, "_declared_contract"):
        return False
    return is_known_to_have_opted_in(cls._app) or settings_opt_in(cls._app)


def result_of_repeated_call(result: Any) -> bool:
    repeated = repeated_call.get()
    return repeated is not None and repeated[0] == result.id


def results_with_repeats(group: Any, /, *_: Any, **__: Any) -> bool:
    return len({member.id for member in group.results}) < len(group.results) and has_opted_in(group.app)


def task_registry(tasks: Mapping[str, Any], _name: Any) -> bool:
    return any(getattr(task, "previous_names", None) and has_opted_in(task.app) for task in tasks.values())


def workhorse_url(url: Any, /, *_: Any, **__: Any) -> bool:
    return is_workhorse_url(url)


def workhorse_broker(app: Any, /, *_: Any, **__: Any) -> bool:
    return bool(app.producer_pool.connections.connection.transport.driver_type == DRIVER)


def workhorse_backend(owner: Any, /, *_: Any, **__: Any) -> bool:
    return is_our_backend(owner.app.backend)


def workhorse_producer(producer: Any, /, *_: Any, **__: Any) -> bool:
    connection = producer.connection
    return connection is not None and connection.transport.driver_type == DRIVER


def caller_transaction_possible(*_: Any, **__: Any) -> bool:
    """True inside a ``publish_on`` block, and in a Django project that has installed our Django app."""
    return (caller_transaction.chosen_source.get() or caller_transaction.default_source) is not None


def outgoing_message(app: Any, producer: Any, name: str, message: Any, /, **options: Any) -> bool:
    # A call can bring a workhorse:// connection of its own.
    if has_opted_in(app) or LABEL in options or VERSION in options or workhorse_producer(producer):
        return True
    unsent = TaskMessage.unsent(message.headers, message.body)
    if unsent.is_protocol_1:
        return False
    args, kwargs, embedded = unsent.parts
    return (
        _call_has_headers(name, options.get("headers"), args, kwargs)
        or any(map(_signature_has_headers, filter(None, embedded.values())))
        # A retry may have replaced the headers of its message.
        or bool(message.headers["retries"] and running_task())
    )


def incoming_request(request: Any, /, *_: Any, **__: Any) -> bool:
    """For a worker's ``Request``. A worker without this package publishes the headers as properties."""
    return (
        has_opted_in(request.app)
        or LABEL in (request.message.properties or ())
        or _call_has_headers(request.type, request.request_dict, request.args, request.kwargs)
    )


def task_request(task: Any, *_: Any, **__: Any) -> bool:
    return has_opted_in(task.app) or _context_has_headers(task.request)


def running_task(*_: Any, **__: Any) -> bool:
    task = get_current_task()
    return task is not None and task_request(task)


def stored_result(
    backend: Any,
    task_id: Any,
    result: Any,
    state: Any,
    traceback: Any = None,
    request: Any = None,
    *_: Any,
    **__: Any,
) -> bool:
    return has_opted_in(backend.app) or _context_has_headers(request)


def canvas_to_run(signature: Any, /, *_: Any, **__: Any) -> bool:
    return has_opted_in(signature.app) or _signature_has_headers(signature)


def chord_to_run(
    chord: Any, /, header: Any, body: Any, partial_args: Any, app: Any = None, *_: Any, **__: Any
) -> bool:
    return has_opted_in(app or chord.app) or _signature_has_headers([header, body])


def step_with_shape(*_: Any, **options: Any) -> bool:
    """Only a producer on our broker gives a signature this option."""
    return SHAPE in options


def signature_with_headers(signature: Any, /, *_: Any, **__: Any) -> bool:
    return LABEL in signature.options or ENCRYPTED in signature.options


def traced_task(name: Any, task: Any, /, *_: Any, **__: Any) -> bool:
    return has_opted_in(task.app)


def signature_to_show(signature: Any, /, *_: Any, **__: Any) -> bool:
    return is_known_to_have_opted_in(signature.app) or _signature_has_headers(signature)


def periodic_task(app: Any, schedule: Any, sig: Any, *_: Any, **__: Any) -> bool:
    # Reading the name binds a task that is still lazy, which may opt the app in. Celery reads it next.
    return bool(sig.name) and (is_known_to_have_opted_in(app) or _signature_has_headers(sig))


def schedule_entry(entry: Any) -> bool:
    return entry.app is not None and (
        opts_in_now(entry.app) or _call_has_headers(entry.task, entry.options, entry.args, entry.kwargs)
    )


def settings(settings: Any, /, *_: Any, **__: Any) -> bool:
    schedule = settings.get("beat_schedule")
    if not (schedule and isinstance(schedule, Mapping)):
        return False
    return opts_in_now(observers.app_of_settings(settings)) or _signature_has_headers(list(schedule.values()))


def logged_message(owner: Any, /, *args: Any, **kwargs: Any) -> bool:
    """For a pool or a consumer. The message may be undecodable, so its text is searched for the header."""
    if isinstance(owner, BasePool) and not pool_logger.isEnabledFor(logging.DEBUG):
        return False
    if owner.app is None or has_opted_in(owner.app):
        return True
    return any(
        LABEL in safe_repr((one.headers, one.properties, one.body) if isinstance(one, Message) else one)
        for one in (*args, *kwargs.values())
    )


def _context_has_headers(request: Any) -> bool:
    """Celery makes each header a field of the request, except in eager mode."""
    fields = getattr(request, "__dict__", {})
    return LABEL in (fields.get("headers") or ()) or _call_has_headers(
        fields.get("task"), fields, fields.get("args"), fields.get("kwargs")
    )


def _call_has_headers(name: Any, fields: Mapping[str, Any] | None, args: Any, kwargs: Any) -> bool:
    if fields and LABEL in fields:
        return True
    if name not in WRAPPER_TASKS or not isinstance(kwargs, Mapping):
        return False
    # Celery's own tasks for maps and canvases take other tasks' signatures as arguments.
    return _signature_has_headers([args, *map(kwargs.get, ("task", "tasks", "header", "body"))])


def _signature_has_headers(value: Any) -> bool:
    """Searches a signature or a list of them to any depth, without advancing a group's generator."""
    if isinstance(value, list | tuple):
        return any(map(_signature_has_headers, canvas.produced(value)))
    if not signatures.is_signature(value):
        return False
    options = value.get("options") or {}
    return (
        VERSION in options
        or _call_has_headers(value["task"], options, None, value.get("kwargs"))
        or any(_signature_has_headers(options[link]) for link in signatures.LINKS if link in options)
    )


def claimed_task(*_: Any, **__: Any) -> bool:
    """A task from our broker runs or ends in this thread."""
    return current_ending.get() is not None
