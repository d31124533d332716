"""Enqueueing tasks and waiting for their results in asyncio, without blocking the event loop."""

from celery_workhorse.aio.enqueueing import enqueue
from celery_workhorse.aio.waiting import get

__all__ = ["enqueue", "get"]
