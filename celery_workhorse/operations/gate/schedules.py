"""Tries the calls that beat would send: those of ``beat_schedule``, and django-celery-beat's rows."""

import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from celery.beat import BeatLazyFunc
from kombu.exceptions import EncodeError

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.errors import WorkhorseError
from celery_workhorse.contracts.partial_calls import PartialContract, PendingValue, ValueNeeded, holds_pending
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.operations import decoding, message_calls
from celery_workhorse.operations.errors import NextStep
from celery_workhorse.operations.gate.trial import Failure, Trial
from celery_workhorse.operations.verdict import Problem
from celery_workhorse.task import instances, previous_names

_DJANGO_APP = "django_celery_beat"
_KNOWN_SCHEDULERS = ("celery.beat", "celery_workhorse", _DJANGO_APP, "django")


class _Schedule(NamedTuple):
    name: str
    task: str
    args: Any
    kwargs: Any
    options: Mapping[str, Any]
    in_code: bool


def try_in_code(trial: Trial, *, offline: bool) -> None:
    _try(trial, _in_code(trial), offline)


def try_stored(trial: Trial, *, offline: bool) -> None:
    _try(trial, _in_django(trial, offline), offline)


def _try(trial: Trial, schedules: Iterator[_Schedule], offline: bool) -> None:
    """``offline`` asks no database, and lets a task that this app lacks pass for another app's."""
    for schedule in schedules:
        if trial.ignores(schedule.task):
            continue
        try:
            failures = [failure for failure in _failures(trial, schedule) if failure]
        except ValueNeeded:
            failures = []
        except (WorkhorseError, EncodeError) as error:
            failures = [Failure(schedule.task, None, type(error).__name__, str(error))]
        except decoding.MALFORMED:
            failures = [Failure(schedule.task, None, "TypeError", "Its arguments or options are malformed.")]
        for task, version, _, reason in failures:
            start = f"The schedule {schedule.name!r}"
            if reason is not None:
                trial.problems.append(Problem("fails", task, version, f"{start} would fail: {reason}"))
            elif task in trial.tasks:
                text = f"{start} is written for version {version} of {task}, which this code does not have."
                trial.problems.append(Problem("dropped", task, version, text))
            elif offline:
                trial.not_tried.append(f"{start}, because this app has no task {task}.")
            else:
                text = (
                    f"{start} sends the task {task}, which this code does not have. "
                    f"{previous_names.advice(trial.app, task)}"
                )
                ignore = NextStep("ignore", task=task)
                trial.problems.append(Problem("dropped", task, version, text, next_steps=[ignore]))


def _failures(trial: Trial, schedule: _Schedule) -> Iterator[Failure | None]:
    if schedule.task in signatures.CONTAINER_TASKS and schedule.kwargs.keys() & {"tasks", "header"}:
        canvas = {**schedule._asdict(), "subtask_type": schedule.task.removeprefix("celery.")}
        yield from _failures_of_embedded(trial, schedule, message_calls.in_canvas(canvas))
        return
    # Beat calls these as it sends, and they may do anything.
    args = [PendingValue() if isinstance(value, BeatLazyFunc) else value for value in schedule.args]
    kwargs = {k: PendingValue() if isinstance(v, BeatLazyFunc) else v for k, v in schedule.kwargs.items()}
    is_partial = holds_pending([args, kwargs])
    if is_partial:
        trial.not_tried.append(f"The values that the schedule {schedule.name!r} gets from a BeatLazyFunc.")
    task = trial.tasks.get(schedule.task)
    name = task.name if task else schedule.task
    call = Call(signatures.stated_headers(name, schedule.options), args, kwargs)
    contract = trial.contracts.get(name)
    if contract is not None and call.contract_headers.version in (None, *contract.specs):
        if not is_partial:
            call = Call(call.contract_headers, *instances.flat_call(task, args, kwargs, schedule.options))
        if call.contract_headers.version is None and not schedule.in_code:
            call = call._replace(contract_headers=contract.infer_version(call, schedule.name))
        call = (PartialContract(contract) if is_partial else contract).write(call)
    yield trial.failure(call, is_partial=is_partial)
    inside = [*message_calls.mapped(call), *message_calls.linked(schedule.options)]
    yield from _failures_of_embedded(trial, schedule, inside)


def _failures_of_embedded(
    trial: Trial, schedule: _Schedule, calls: list[message_calls.Embedded]
) -> Iterator[Failure | None]:
    for embedded in calls:
        headers = embedded.call.contract_headers
        if any(
            isinstance(one, BeatLazyFunc) for one in (*embedded.call.args, *embedded.call.kwargs.values())
        ):
            trial.not_tried.append(
                f"{headers.task} in the schedule {schedule.name!r}, which has a BeatLazyFunc."
            )
            continue
        if inner := trial.contracts.get(headers.task):
            # Beat's send gives a signature without a version the last one.
            embedded = embedded._replace(
                call=embedded.call._replace(contract_headers=inner.complete(headers))
            )
        yield trial.failure_of_embedded(embedded)


def _in_code(trial: Trial) -> Iterator[_Schedule]:
    scheduler = trial.app.conf.beat_scheduler
    if not str(getattr(scheduler, "__module__", scheduler)).startswith(_KNOWN_SCHEDULERS):
        trial.not_tried.append(f"Any schedules that {scheduler} keeps outside beat_schedule.")
    for name, entry in (trial.app.conf.beat_schedule or {}).items():
        fields = entry if isinstance(entry, Mapping) else vars(entry)
        args, kwargs, options = (fields.get(field) for field in ("args", "kwargs", "options"))
        yield _Schedule(name, str(fields.get("task")), args or (), kwargs or {}, options or {}, in_code=True)


def _in_django(trial: Trial, offline: bool) -> Iterator[_Schedule]:
    models = sys.modules.get(f"{_DJANGO_APP}.models")
    if models is None:
        return
    if offline:
        trial.not_tried.append("The schedules of django-celery-beat, because --lock uses no database.")
        return
    from django.db import Error

    # Beat overwrites a row that has the name of a schedule in the code.
    stored = models.PeriodicTask.objects.filter(enabled=True).exclude(
        name__in=list(trial.app.conf.beat_schedule or ())
    )
    try:
        rows = list(stored.order_by("name").values_list("name", "task", "args", "kwargs", "headers"))
    except Error as error:
        trial.not_tried.append(f"The schedules of django-celery-beat: reading raised {type(error).__name__}.")
        return
    for name, task, *texts in rows:
        try:
            args, kwargs, headers = (json.loads(text or "null") for text in texts)
        except ValueError:
            trial.not_tried.append(f"The schedule {name!r}, which is not JSON. Beat will disable it.")
        else:
            yield _Schedule(name, task, args or (), kwargs or {}, {"headers": headers}, in_code=False)
