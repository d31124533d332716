"""Keeps sensitive values out of Sentry's events, which hold a task's arguments and every frame's locals."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from celery_workhorse.contracts.json_values import NotJSON, TooLarge, json_view
from celery_workhorse.encryption.keyring import key_texts
from celery_workhorse.task.requests import redacted_call, sensitive_of
from celery_workhorse.upstream.running import configured_apps, running_tasks
from celery_workhorse.upstream.sending import represent

__all__ = ["before_send"]

Event = TypeVar("Event", bound=Mapping[str, Any])

_PACKAGE = "celery_workhorse."
_FILTERED = "[Filtered]"

# The parts of an event that a handler, or a library that it calls, fills with text of its own.
_FREE_TEXT = ("breadcrumbs", "contexts", "extra", "logentry", "message", "spans", "tags", "user")

# A shorter secret would match unrelated text all over the event.
_MIN_SECRET_LENGTH = 6


def before_send(event: Event, hint: object) -> Event:
    """For ``sentry_sdk.init(before_send=...)``. If it raises, Sentry drops the event."""
    fields: Any = event
    running = running_tasks()
    sensitive_tasks = [task for task in running if sensitive_of(task.app, task.request)]
    errors = fields.get("exception", {}).get("values", [])
    traces = [*errors, *fields.get("threads", {}).get("values", []), fields]
    frames = [frame for trace in traces for frame in (trace.get("stacktrace") or {}).get("frames", ())]

    if sensitive_tasks or _may_hold_a_payload(errors, frames, in_task=bool(running)):
        for frame in frames:
            frame.pop("vars", None)
    _redact_job(fields.get("extra", {}).get("celery-job"), running, sensitive_tasks)
    if sensitive_tasks:
        # An error that the handler reports to Sentry itself has not been replaced by a RedactedTaskError.
        for error in errors:
            if not _is_ours(error):
                error["value"] = _FILTERED
        secrets = sorted(
            {text for task in sensitive_tasks for text in _secrets_of(task)}, key=len, reverse=True
        )
        fields.update(
            {part: _replace_secrets(secrets, fields[part]) for part in _FREE_TEXT if part in fields}
        )
    # A frame's local variables can hold an app's settings.
    if keys := [key for app in configured_apps() for key in key_texts(app.conf)]:
        fields.update(_replace_secrets(keys, fields))
    return event


def _is_ours(entry: Mapping[str, Any]) -> bool:
    return (entry.get("module") or "").startswith(_PACKAGE)


def _may_hold_a_payload(errors: list[Any], frames: list[Any], *, in_task: bool) -> bool:
    """True for errors in an enqueue or in a worker's main process, where the task cannot be identified."""
    if any(map(_is_ours, errors)):
        return True
    enqueueing = any(frame.get("function") in ("apply_async", "send_task") for frame in frames)
    return any(map(_is_ours, frames)) and (enqueueing or not in_task)


def _redact_job(job: Any, running: list[Any], sensitive_tasks: list[Any]) -> None:
    if not isinstance(job, dict) or not job.keys() & {"args", "kwargs"}:
        return
    task = next((task for task in running if task.name == job.get("task_name")), None)
    if task is not None and task in sensitive_tasks:
        job["args"], job["kwargs"] = represent(task.app, *redacted_call(task.app, task.request))
    elif task is None or sensitive_tasks:
        # The sensitive keys of this job are unknown, for example because its request has ended.
        job["args"] = job["kwargs"] = _FILTERED


def _secrets_of(task: Any) -> set[str]:
    request = task.request
    attempt = request.workhorse_attempt
    # The call as it was sent counts too, because a migration may have changed a value.
    calls = [request.args, request.kwargs, attempt and [attempt.call.args, attempt.call.kwargs]]
    try:
        real, shown = json_view(calls)[0], json_view(redacted_call(task.app, request))[0]
    except (NotJSON, TooLarge):
        return set()
    return {
        text for text in set(_strings_in(real)) - set(_strings_in(shown)) if len(text) >= _MIN_SECRET_LENGTH
    }


def _strings_in(view: Any) -> Iterator[str]:
    if isinstance(view, str):
        yield view
    elif isinstance(view, dict | list):
        for item in view.values() if isinstance(view, dict) else view:
            yield from _strings_in(item)


def _replace_secrets(secrets: list[str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_secrets(secrets, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_secrets(secrets, item) for item in value]
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, _FILTERED)
    return value
