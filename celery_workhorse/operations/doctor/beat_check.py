"""``doctor``'s check for ticks that are a minute overdue."""

from collections.abc import Iterator

from celery_workhorse.db.database import Database
from celery_workhorse.operations.doctor.findings import Finding
from celery_workhorse.operations.schedules import sql
from celery_workhorse.operations.text import counted, duration

_NAMED = 5


def overdue(database: Database) -> Iterator[Finding]:
    for one in sql.overdue(database, _NAMED):
        names = ", ".join(map(repr, one.names)) + (", and others" if one.total > _NAMED else "")
        late = f"{counted(one.total, 'schedule')} overdue, by up to {duration(one.seconds)}: {names}."
        if one.cause == "no_beat":
            yield Finding(
                "no_beat",
                f"No beat of the app {one.app!r} runs, and it has {late}",
                "Start `celery beat` with the scheduler celery_workhorse.beat:Scheduler. "
                "If that app is gone for good, delete its schedules.",
            )
        elif one.cause == "failing":
            yield Finding(
                "schedule_failing",
                f"Beat fails to send ticks of the app {one.app!r}, which has {late} "
                f"The error of the first is: {one.errors[0]}",
                "Deploy code that takes the call, or set the schedule again, or pause or delete it. "
                "Beat tries again within a minute.",
            )
        else:
            yield Finding(
                "beat_behind",
                f"A beat of the app {one.app!r} runs, but it has {late}",
                "Start more beats if many ticks are due. Otherwise, look for an open transaction "
                "that has set or deleted those schedules.",
            )
