"""``set_schedule`` and ``delete_schedule`` for asyncio. They join ``async with publish_on``."""

import functools
from collections.abc import Mapping
from datetime import tzinfo
from typing import Any

from celery_workhorse import beat
from celery_workhorse.aio.enqueueing import in_thread


async def set_schedule(
    name: str,
    signature: Mapping[str, Any],
    schedule: Any,
    *,
    timezone: str | tzinfo | None = None,
    app: Any = None,
) -> None:
    action = functools.partial(beat.set_schedule, name, signature, schedule, timezone=timezone, app=app)
    await in_thread(action, "aio.set_schedule", "beat.set_schedule()")


async def delete_schedule(name: str, *, app: Any = None) -> bool:
    action = functools.partial(beat.delete_schedule, name, app=app)
    return await in_thread(action, "aio.delete_schedule", "beat.delete_schedule()")
