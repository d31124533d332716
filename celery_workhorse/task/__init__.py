"""Contracts in Celery: the task class, and the hooks that cover the routes which pass it by."""

import functools
from typing import Any

from celery import Celery, Task, group, signals
from celery.app.utils import Settings
from celery.backends.base import Backend
from celery.beat import ScheduleEntry, Scheduler
from celery.canvas import Signature, xmap, xstarmap
from celery.worker.request import Request
from kombu.utils.json import JSONEncoder

from celery_workhorse.contracts import json_values
from celery_workhorse.contracts.instances import open_up
from celery_workhorse.task import (
    beat,
    eager,
    embedded_signatures,
    execution,
    groups,
    instances,
    redacted_output,
    requests,
    sending,
    size_limits,
    worker,
)
from celery_workhorse.task.base import ContractTask, refuse_contract_without_base
from celery_workhorse.task.registry import sync_contracts
from celery_workhorse.upstream import models, observers
from celery_workhorse.upstream.canvas import Chain, Chord
from celery_workhorse.upstream.sending import intercept
from celery_workhorse.upstream.wrapping import on_subclass, wrap, wrap_everywhere

__all__ = ["ContractTask", "install", "sync_contracts"]


@functools.cache
def install() -> None:
    """Hook into Celery for the whole process: a message has its contract also where the task is unknown."""
    json_values.converters.extend([_as_kombu_encodes, open_up])
    models.intercept_returned_model(instances.dump_result)
    on_subclass(Task, refuse_contract_without_base)

    intercept(sending.send)
    wrap(group, "apply_async", groups.apply_group_async)
    wrap(group, "apply", groups.apply_group)
    wrap(Chord, "run", groups.run_chord)
    wrap(Task, "replace", embedded_signatures.replace)
    for owner in (Task, Chain, Chord):
        wrap(owner, "apply", eager.apply)

    wrap(Task, "start_strategy", worker.start_strategy)
    wrap(Signature, "__call__", execution.call_signature)
    observers.reserve_request_fields(*requests.FIELDS)
    signals.worker_init.connect(size_limits.limit_results)
    signals.task_prerun.connect(_before_any_task)

    wrap(Request, "__init__", redacted_output.init_request)
    wrap(Request, "info", redacted_output.request_info)
    wrap(Signature, "reprcall", redacted_output.signature_repr)
    for owner in (xmap, xstarmap):
        wrap(owner, "__repr__", redacted_output.signature_repr)
    wrap_everywhere(Backend, "store_result", redacted_output.store_result)
    observers.filter_logged_result(redacted_output.redacted_result)
    observers.silence_message_dumps()

    wrap(Scheduler, "apply_async", beat.fire)
    wrap(Celery, "add_periodic_task", beat.add_periodic_task)
    wrap(Settings, "table", beat.settings_table)
    wrap_everywhere(ScheduleEntry, "__repr__", beat.entry_repr)
    signals.beat_init.connect(beat.sync_at_start)


def _before_any_task(task: Any, **_: Any) -> None:
    request = task.request
    if request.is_eager:
        eager.start(task, request)
    if request.chain or request.callbacks or request.errbacks or request.chord is not None:
        embedded_signatures.prepare_follow_ups(task, request)


def _as_kombu_encodes(value: Any) -> Any:
    """Covers ``__json__``, Django's lazy strings and the types that an app has registered with Kombu."""
    encoded = JSONEncoder().default(value)
    is_marked = isinstance(encoded, dict) and encoded.keys() == {"__type__", "__value__"}
    return encoded["__value__"] if is_marked else encoded


install()
