"""What asyncio code calls: enqueueing, waiting for results, and the calls of ``async def`` tasks."""

from celery_workhorse.aio.enqueueing import enqueue
from celery_workhorse.aio.in_tasks import checkpoint, finish_on
from celery_workhorse.aio.schedules import delete_schedule, set_schedule
from celery_workhorse.aio.waiting import get
from celery_workhorse.task.lifespans import lifespan

__all__ = ["checkpoint", "delete_schedule", "enqueue", "finish_on", "get", "lifespan", "set_schedule"]
