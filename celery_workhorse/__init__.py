"""Versioned task contracts, a PostgreSQL broker and a PostgreSQL result backend for Celery.

PYTEST_DONT_REWRITE: Kombu may import this package before pytest finds its plugin, and pytest would warn.
"""

# Kombu imports this package while it is itself being imported, so nothing may load before it is asked for.

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from celery_workhorse.contracts.definition import Contract, Version, unchanged
    from celery_workhorse.contracts.errors import (
        ContractConflictError,
        ContractDefinitionError,
        ContractUnavailableError,
        ContractValidationError,
        DecryptionError,
        MigrationError,
        RedactedTaskError,
        SizeLimitError,
        WorkhorseError,
    )
    from celery_workhorse.contracts.flow_options import Concurrency, Debounce, Ordered, Rate, Unique
    from celery_workhorse.contracts.sensitive_names import SENSITIVE_KEYS
    from celery_workhorse.contracts.sources import Schema
    from celery_workhorse.contrib.finishing import finish_on
    from celery_workhorse.contrib.transactions import publish_on
    from celery_workhorse.db.errors import ConfigurationError, ConnectionLost, LeaseLostError, SchemaError
    from celery_workhorse.operations.errors import BadRequest, NotFound, Refused
    from celery_workhorse.operations.operator import Operator
    from celery_workhorse.task import ContractTask, TaskInterrupted, contract_task, sync_contracts

__all__ = [
    "SENSITIVE_KEYS",
    "BadRequest",
    "Concurrency",
    "ConfigurationError",
    "ConnectionLost",
    "Contract",
    "ContractConflictError",
    "ContractDefinitionError",
    "ContractTask",
    "ContractUnavailableError",
    "ContractValidationError",
    "Debounce",
    "DecryptionError",
    "LeaseLostError",
    "MigrationError",
    "NotFound",
    "Operator",
    "Ordered",
    "Rate",
    "RedactedTaskError",
    "Refused",
    "Schema",
    "SchemaError",
    "SizeLimitError",
    "TaskInterrupted",
    "Unique",
    "Version",
    "WorkhorseError",
    "contract_task",
    "finish_on",
    "publish_on",
    "sync_contracts",
    "unchanged",
]

# Searched in this order, the cheapest to import first.
_HOMES = (
    "contracts.errors",
    "db.errors",
    "contracts.sensitive_names",
    "contracts.sources",
    "contracts.definition",
    "contracts.flow_options",
    "task",
    "contrib.transactions",
    "contrib.finishing",
    "operations.errors",
    "operations.operator",
)


# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in __all__:
            if name in ("Contract", "Concurrency", "Debounce", "Ordered", "Rate", "Unique"):
                # Its hooks must be in place to notice one of these on a task that is no ContractTask.
                importlib.import_module(f"{__name__}.task")
            for home in _HOMES:
                module = importlib.import_module(f"{__name__}.{home}")
                if hasattr(module, name):
                    return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
