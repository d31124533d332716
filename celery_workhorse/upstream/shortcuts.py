"""Slow steps of every publish and every stored result, replaced by quicker ones with the same outcome."""

import functools
from datetime import datetime
from typing import Any

from celery import Celery, states
from celery.app.amqp import AMQP

from celery_workhorse.upstream import versions
from celery_workhorse.upstream.reprs import simple_repr


def use_quick_reprs(create_sender: Any, amqp: Any) -> Any:
    """Runs at an app's first publish, and changes only that app. One that builds its own messages is left."""
    create_message = amqp.create_task_message
    if getattr(create_message, "__func__", None) is AMQP.as_task_v2:
        amqp.create_task_message = functools.partial(_create_message, amqp, create_message)
    return create_sender(amqp)


def _create_message(
    amqp: Any,
    create: Any,
    /,
    task_id: Any,
    name: Any,
    args: Any = None,
    kwargs: Any = None,
    *more: Any,
    **options: Any,
) -> Any:
    # Celery calls saferepr only for a repr that is still None.
    if options.get("argsrepr") is None:
        options["argsrepr"] = simple_repr(args or (), amqp.argsrepr_maxsize)
    if options.get("kwargsrepr") is None:
        options["kwargsrepr"] = simple_repr(kwargs or {}, amqp.kwargsrepr_maxsize)
    return create(task_id, name, args, kwargs, *more, **options)


def declare_once(original: Any, producer: Any, entity: Any, *args: Any, **kwargs: Any) -> Any:
    if entity and hash(entity) in producer.connection.declared_entities and entity.can_cache_declaration:
        return False
    return original(producer, entity, *args, **kwargs)


def result_meta(backend: Any, result: Any, state: str, traceback: Any, request: Any) -> dict[str, Any]:
    """``Backend._get_result_meta``, which spends most of its time on the clock and on finding a setting."""
    app = backend.app
    if app.conf["result_extended"] or type(app).now is not Celery.now or not versions.are_known():
        return dict(backend._get_result_meta(result, state, traceback, request))
    meta = {
        "status": state,
        "result": result,
        "traceback": traceback,
        "children": backend.current_task_children(request),
        "date_done": datetime.now(app.timezone).isoformat() if state in states.READY_STATES else None,
    }
    if group_id := getattr(request, "group", None):
        meta["group_id"] = group_id
    if parent_id := getattr(request, "parent_id", None):
        meta["parent_id"] = parent_id
    return meta
