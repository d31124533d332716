"""Flower's Broker page counts queues through a factory that knows only RabbitMQ and Redis."""

import asyncio
import sys
from collections.abc import Iterable
from typing import Any

from celery_workhorse.store import routing
from celery_workhorse.store.database import Database
from celery_workhorse.store.options import Options
from celery_workhorse.store.url import is_workhorse_url


class _Queues:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def queues(self, names: Iterable[str]) -> list[dict[str, Any]]:
        return [await asyncio.to_thread(self._describe, name) for name in names]

    def _describe(self, name: str) -> dict[str, Any]:
        _declared, ready, consumers = routing.inspect_queue(self._database, name)
        return {"name": name, "messages": ready, "messages_ready": ready, "consumers": consumers}


def install() -> None:
    """Does nothing in a process that has not loaded Flower."""
    for name in ("flower.views", "flower.views.broker", "flower.api.tasks"):
        module = vars(sys.modules[name]) if name in sys.modules else {}
        if "Broker" in module:
            module["Broker"] = _knowing_ours(module["Broker"])


def _knowing_ours(factory: Any) -> Any:
    def broker(url: str, *args: Any, **kwargs: Any) -> Any:
        if is_workhorse_url(url):
            return _Queues(Database.at(url, Options.parse(kwargs.get("broker_options"))))
        return factory(url, *args, **kwargs)

    return broker
