"""Flower's Broker page counts queues through a factory that knows only RabbitMQ and Redis."""

import asyncio
from collections.abc import Iterable
from typing import Any

from celery_workhorse.db import routing
from celery_workhorse.db.database import Database
from celery_workhorse.db.options import Options


class _QueueCounter:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def queues(self, names: Iterable[str]) -> list[dict[str, Any]]:
        return [await asyncio.to_thread(self._describe, name) for name in names]

    def _describe(self, name: str) -> dict[str, Any]:
        _declared, ready, consumers = routing.inspect_queue(self._database, name)
        return {"name": name, "messages": ready, "messages_ready": ready, "consumers": consumers}


def queue_counter(_original: Any, url: str, *_: Any, **options: Any) -> _QueueCounter:
    return _QueueCounter(Database.at(url, Options.parse(options.get("broker_options"))))
