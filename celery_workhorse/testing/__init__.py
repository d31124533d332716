"""Helpers for an application's own tests."""

# pytest imports this package in every project that has it installed, so nothing loads before it is asked for.

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from celery_workhorse.testing.broker import Broker
    from celery_workhorse.testing.enqueued import Enqueued
    from celery_workhorse.testing.migrations import check_migrations

__all__ = ["Broker", "Enqueued", "check_migrations"]

_MODULES = {"Broker": "broker", "Enqueued": "enqueued", "check_migrations": "migrations"}


# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
