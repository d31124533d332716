"""A scheduler for Celery's beat, of which any number may run at once. Each tick is sent by one of them."""

from celery_workhorse.beat.last_runs import import_last_runs
from celery_workhorse.beat.scheduler import Scheduler

__all__ = ["Scheduler", "import_last_runs"]
