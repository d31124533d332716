"""Contracts in Celery: the task class, and the hooks for the routes that do not pass through it."""

from typing import Any

from kombu.utils.json import JSONEncoder

from celery_workhorse.contracts import json_values
from celery_workhorse.contracts.instances import open_up
from celery_workhorse.task.base import ContractTask
from celery_workhorse.task.checkpoints import TaskInterrupted
from celery_workhorse.task.decorator import contract_task
from celery_workhorse.task.registry import sync_contracts

__all__ = ["ContractTask", "TaskInterrupted", "contract_task", "sync_contracts"]


def _as_kombu_encodes(value: Any) -> Any:
    """Covers ``__json__``, Django's lazy strings and the types that an app has registered with Kombu."""
    encoded = JSONEncoder().default(value)
    is_marked = isinstance(encoded, dict) and encoded.keys() == {"__type__", "__value__"}
    return encoded["__value__"] if is_marked else encoded


json_values.converters.extend([_as_kombu_encodes, open_up])

# An import from the layer above, so that no way to reach ContractTask, such as a pickle, misses the patches.
import celery_workhorse.patches.contracts  # noqa: E402, F401
