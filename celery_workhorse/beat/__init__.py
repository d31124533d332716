"""A scheduler for Celery's beat, of which any number may run at once. Each tick is sent by one of them."""

from celery_workhorse.beat.last_runs import import_last_runs
from celery_workhorse.beat.scheduler import Scheduler
from celery_workhorse.beat.schedules import StoredSchedule, delete_schedule, list_schedules, set_schedule

__all__ = [
    "Scheduler",
    "StoredSchedule",
    "delete_schedule",
    "import_last_runs",
    "list_schedules",
    "set_schedule",
]
