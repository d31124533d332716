"""Contracts in Celery: the task class, and the hooks for the routes that do not pass through it."""

from typing import Any

from kombu.utils.json import JSONEncoder

from celery_workhorse.contracts import json_values
from celery_workhorse.contracts.instances import open_up
from celery_workhorse.task import eager, embedded_signatures
from celery_workhorse.task.base import ContractTask
from celery_workhorse.task.registry import sync_contracts
from celery_workhorse.upstream import patches

__all__ = ["ContractTask", "sync_contracts"]


def before_any_task(task: Any, **_: Any) -> None:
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


json_values.converters.extend([_as_kombu_encodes, open_up])
patches.install(patches.CONTRACTS)
