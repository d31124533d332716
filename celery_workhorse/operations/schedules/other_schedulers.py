"""Reading the entries of django-celery-beat, of redbeat and of Celery's own file."""

import dbm
import importlib
import pickle
import shelve
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from celery.utils.time import maybe_make_aware
from kombu.utils import json

from celery_workhorse.beat import cron_strings
from celery_workhorse.db.errors import ConfigurationError, ConnectionLost

_NOT_IN_CODE = "It came from beat_schedule, which no longer has it."


class Entry(NamedTuple):
    name: str
    last_run: datetime | None
    # Why it cannot become a stored schedule. Its last run still counts for an entry in the code.
    obstacle: str | None = None
    signature: Mapping[str, Any] = {}
    schedule: Any = None
    timezone: Any = None
    is_enabled: bool = True
    # For one that has never run, when it began to count.
    since: datetime | None = None


def _signature(task: str, args: Any, kwargs: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    kind = task.removeprefix("celery.") if task in ("celery.chain", "celery.group", "celery.chord") else None
    return {"task": task, "args": args, "kwargs": kwargs, "options": dict(options), "subtask_type": kind}


def _aware(moment: datetime | None) -> datetime | None:
    """These schedulers take a time without a zone to be in UTC."""
    return moment and maybe_make_aware(moment)


def of_django(app: Any) -> Iterator[Entry]:
    try:
        models = importlib.import_module("django_celery_beat.models")
    except Exception as error:
        raise ConfigurationError(
            f"The models of django-celery-beat cannot be loaded ({type(error).__name__}). Run this with "
            "`-A APP`, and with django_celery_beat still in INSTALLED_APPS."
        ) from None
    from django.db import Error

    try:
        for row in (
            models.PeriodicTask.objects.select_related("crontab", "interval").order_by("name").iterator()
        ):
            yield _of_django_row(row, app.now())
    except Error as error:
        raise ConnectionLost(f"The tables of django-celery-beat cannot be read: {error}") from None


def _of_django_row(row: Any, now: datetime) -> Entry:
    entry, starts = Entry(row.name, _aware(row.last_run_at)), _aware(row.start_time)
    obstacles = {
        "It runs only once. Send its task with an eta.": row.one_off or row.clocked_id,
        "It is a solar schedule, which only beat_schedule can have.": row.solar_id,
        "It has a time at which it expires, which a stored schedule cannot have.": row.expires,
        "Its start time has not come yet. Import it after that.": starts and starts > now,
    }
    if obstacle := next((text for text, holds in obstacles.items() if holds), None):
        return entry._replace(obstacle=obstacle)
    try:
        args, kwargs, headers = (json.loads(text or "null") for text in (row.args, row.kwargs, row.headers))
        headers = {**(headers or {}), "periodic_task_name": row.name}
        schedule = row.schedule
    except (AttributeError, TypeError, ValueError):
        return entry._replace(obstacle="Its arguments, its headers or its schedule are malformed.")
    options = {name: getattr(row, name) for name in ("queue", "exchange", "routing_key", "priority")}
    options = {name: value for name, value in options.items() if value not in (None, "")}
    if row.expire_seconds:
        options["expires"] = row.expire_seconds
    zone = None
    if row.crontab_id:
        # Its own class of crontab has a zone, unless DJANGO_CELERY_BEAT_TZ_AWARE is off.
        schedule, zone = cron_strings.as_text(schedule), vars(schedule).get("tz")
    return entry._replace(
        signature=_signature(row.task, args or (), kwargs or {}, {**options, "headers": headers}),
        schedule=schedule,
        timezone=zone,
        is_enabled=row.enabled,
        since=max(filter(None, (_aware(row.date_changed), starts)), default=None),
    )


def of_redbeat(app: Any) -> Iterator[Entry]:
    try:
        redbeat, redis = importlib.import_module("redbeat.schedulers"), importlib.import_module("redis")
    except ImportError:
        raise ConfigurationError("Install celery-redbeat, which reads its own entries.") from None
    if not app.conf.first("redbeat_redis_url", "REDBEAT_REDIS_URL"):
        raise ConfigurationError(
            "The app has no redbeat_redis_url. Set it to the Redis that redbeat has used, which by "
            "default was the old broker."
        )
    conf = redbeat.ensure_conf(app)
    try:
        client = redbeat.get_redis(app)
        of_code = client.smembers(conf.statics_key)
        for key in sorted(client.zrange(conf.schedule_key, 0, -1)):
            try:
                found = redbeat.RedBeatSchedulerEntry.from_key(key, app=app)
            except (AttributeError, LookupError, TypeError, ValueError):
                yield Entry(
                    key.removeprefix(conf.key_prefix), None, "Its definition is missing or malformed."
                )
                continue
            yield Entry(
                found.name,
                _aware(found.last_run_at) if found.total_run_count else None,
                _NOT_IN_CODE if found.name in of_code else None,
                _signature(found.task, found.args or (), found.kwargs, found.options),
                found.schedule,
                is_enabled=found.enabled,
                since=_aware(found.last_run_at),
            )
    except redis.RedisError as error:
        raise ConnectionLost(f"The Redis of redbeat cannot be read: {error}") from None


def of_file(path: str) -> Iterator[Entry]:
    """It holds pickles, so it must be the app's own. All its entries came from the code."""
    try:
        with shelve.open(path, "r") as stored:
            entries = stored["entries"]
    except (*dbm.error, KeyError, pickle.UnpicklingError) as error:
        raise ConfigurationError(
            f"{path} cannot be read as the file of Celery's beat ({type(error).__name__}). Stop that beat, "
            "and give the name that it had in --schedule."
        ) from None
    for name, entry in entries.items():
        yield Entry(name, _aware(entry.last_run_at), _NOT_IN_CODE)
