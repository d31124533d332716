"""Keeps sensitive values out of all that Sentry's client sends."""

import collections
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import sentry_sdk  # type: ignore[import-not-found, unused-ignore]
from celery import signals

from celery_workhorse.contracts.errors import DecryptionError
from celery_workhorse.contrib.secret_texts import FILTERED, SensitiveCall, without
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.encryption.keyring import key_texts
from celery_workhorse.task.call_secrets import secrets_of
from celery_workhorse.task.registry import DECLARED
from celery_workhorse.task.requests import redacted_call
from celery_workhorse.upstream.running import configured_apps, running_tasks
from celery_workhorse.upstream.sending import represent
from celery_workhorse.upstream.wrapping import wrap

__all__ = ["before_send", "enable_redaction"]

Event = TypeVar("Event", bound=Mapping[str, Any])

_PACKAGE = "celery_workhorse."

# Their frames hold whole messages, with the arguments of the later steps of a chain.
_MESSAGE_HANDLERS = ("billiard.", "celery.", "kombu.", _PACKAGE)

# The key in an event's hint for the calls in whose scope it was captured.
_CALLS = "celery_workhorse.calls"

# Sentry drops an item in which one of these is malformed.
_IDS_AND_TIMES = frozenset(
    {"event_id", "check_in_id", "trace_id", "span_id", "parent_span_id"}
    | {"timestamp", "start_timestamp", "end_timestamp", "time_unix_nano"}
)

# The secrets that were met in the names of spans. The header of a batch of spans repeats the name of their
# root, and is written by another thread some seconds after the task has ended.
_in_span_names: collections.deque[str] = collections.deque(maxlen=1000)


def enable_redaction() -> None:
    """Call it after ``sentry_sdk.init``. The hooks that were given to ``init`` still run, before these.

    A value is found as it is, and as it looks in a repr, in JSON and in a URL. The event of a failed enqueue
    loses all local variables, and every event loses those of Celery's and Kombu's frames, which hold whole
    messages.
    """
    client: Any = sentry_sdk.get_client()
    if not client.is_active():
        raise ConfigurationError("Sentry has no client yet. Call enable_redaction() after sentry_sdk.init().")
    options = client.options
    if getattr(options["before_send"], "func", None) is _after_own_hook:
        return
    # Each release of the SDK reads only some of these.
    for name, redact in (
        ("before_send", before_send),
        ("before_send_transaction", before_send),
        ("before_send_check_in", before_send),
        ("before_send_log", _redact_item),
        ("before_send_metric", _redact_item),
    ):
        options[name] = functools.partial(_after_own_hook, _own_hook(options, name), redact)
    options["before_send_span"] = functools.partial(_redact_span, _own_hook(options, "before_send_span"))
    # Sessions and the headers of envelopes have no hook.
    wrap(client, "capture_session", _capture_session)
    if client.transport is not None:
        wrap(client.transport, "capture_envelope", _capture_envelope)
    signals.task_prerun.connect(_keep_call_with_scope)
    signals.task_failure.connect(_report_failed_decryption)


def before_send(event: Event, hint: object) -> Event:
    """For ``sentry_sdk.init(before_send=...)``, which sees only errors and messages.

    If it raises, Sentry drops the event.
    """
    fields: Any = event
    given = hint if isinstance(hint, dict) else {}
    running = running_tasks()
    calls = [*filter(None, map(SensitiveCall.of, running)), *given.get(_CALLS, ())]
    errors = fields.get("exception", {}).get("values", [])
    traces = [*errors, *fields.get("threads", {}).get("values", []), fields]
    frames = [frame for trace in traces for frame in (trace.get("stacktrace") or {}).get("frames", ())]

    all_may_hold_secrets = calls or _may_hold_a_payload(errors, frames, in_task=bool(running))
    for frame in frames:
        if all_may_hold_secrets or (frame.get("module") or "").startswith(_MESSAGE_HANDLERS):
            frame.pop("vars", None)
    _redact_job(fields.get("extra", {}).get("celery-job"), running, calls)
    if any(call.has_marked_keys for call in calls):
        # An error that the handler reports to Sentry itself has not been replaced by a RedactedTaskError.
        for error in errors:
            if not _is_ours(error):
                error["value"] = FILTERED
    secrets = _secrets()
    fields.update(without(secrets, {**fields}, keep=_IDS_AND_TIMES))
    if secrets and given.get("attachments"):
        redacted = (_redact_attachment(secrets, one, bool(calls)) for one in given["attachments"])
        given["attachments"] = [one for one in redacted if one]
    return event


def _own_hook(options: Any, name: str) -> Any:
    return options.get(name) or options.get("_experiments", {}).get(name)


def _after_own_hook(own: Any, redact: Callable[[Any, Any], Any], item: Any, hint: Any) -> Any:
    item = own(item, hint) if own else item
    return item and redact(item, hint)


def _secrets() -> set[str]:
    """Of every task in the process, since a task can hand its work to any thread, and the app's keys."""
    calls = {*SensitiveCall.live(), *filter(None, map(SensitiveCall.of, running_tasks()))}
    keys = {key for app in configured_apps() for key in key_texts(app.conf)}
    return keys.union(*(call.secrets for call in calls))


def _keep_call_with_scope(task: Any, **_: Any) -> None:
    """The scope that Sentry opens for a task outlasts its request, and reaches the threads that it starts."""
    scope = sentry_sdk.get_isolation_scope()
    if scope._name == "celery" and (call := SensitiveCall.of(task)):

        def note_call(event: Any, hint: Any) -> Any:
            hint.setdefault(_CALLS, []).append(call)
            return event

        scope.add_event_processor(note_call)


def _report_failed_decryption(sender: Any, exception: BaseException, **_: Any) -> None:
    """It precedes the call that Sentry watches. A task with a contract raises it in that call."""
    if isinstance(exception, DecryptionError) and getattr(sender, DECLARED, None) is None:
        sentry_sdk.capture_exception(exception)


def _redact_item(item: Any, _hint: Any) -> Any:
    return without(_secrets(), item, keep=_IDS_AND_TIMES)


def _redact_span(own: Any, span: Any, hint: Any) -> Any:
    """A span cannot be dropped: if this raised or returned None, Sentry would send it as it was."""
    try:
        secrets = _secrets()
        names = [span["name"], span.get("attributes", {}).get("sentry.segment.name")]
        _in_span_names.extend(secret for secret in secrets if any(secret in str(name) for name in names))
        return without(secrets, (own and own(span, hint)) or span, keep=_IDS_AND_TIMES)
    except Exception:
        return {"name": FILTERED, "attributes": {}}


def _capture_session(capture: Any, session: Any) -> Any:
    fields = {name: getattr(session, name) for name in ("did", "ip_address", "user_agent")}
    vars(session).update(without(_secrets(), fields))
    return capture(session)


def _capture_envelope(capture: Any, envelope: Any) -> Any:
    if _in_span_names and (trace := envelope.headers.get("trace")):
        envelope.headers["trace"] = without(_in_span_names.copy(), trace, keep=_IDS_AND_TIMES)
    return capture(envelope)


def _redact_attachment(secrets: set[str], attachment: Any, is_of_sensitive_task: bool) -> Any:
    try:
        text = attachment.to_envelope_item().get_bytes().decode()
    except UnicodeDecodeError:
        # It could hold a secret in any form.
        return None if is_of_sensitive_task else attachment
    redacted = copy.copy(attachment)
    redacted.filename, text = without(secrets, [attachment.filename, text])
    redacted.bytes = text.encode()
    return redacted


def _is_ours(entry: Mapping[str, Any]) -> bool:
    return (entry.get("module") or "").startswith(_PACKAGE)


def _may_hold_a_payload(errors: list[Any], frames: list[Any], *, in_task: bool) -> bool:
    """True for errors in an enqueue or in a worker's main process, where the task cannot be identified."""
    if any(map(_is_ours, errors)):
        return True
    enqueueing = any(frame.get("function") in ("apply_async", "send_task") for frame in frames)
    return any(map(_is_ours, frames)) and (enqueueing or not in_task)


def _redact_job(job: Any, running: list[Any], calls: list[SensitiveCall]) -> None:
    if not isinstance(job, dict) or not job.keys() & {"args", "kwargs"}:
        return
    name = job.get("task_name")
    if call := next((call for call in calls if call.task.name == name), None):
        app = call.task.app
        is_hidden = secrets_of(app, call.request).hides_arguments
        shown = (FILTERED, FILTERED) if is_hidden else represent(app, *redacted_call(app, call.request))
        job["args"], job["kwargs"] = shown
    elif calls or not any(task.name == name for task in running):
        # The sensitive keys of this job are unknown, for example because its request has ended.
        job["args"] = job["kwargs"] = FILTERED
