"""Beat: tells schedules in the code from stored ones, and keeps their arguments out of logs and reports."""

import logging
from collections.abc import Mapping
from typing import Any

from celery.canvas import Signature

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.errors import ContractConflictError
from celery_workhorse.contracts.headers import VERSION, ContractHeaders
from celery_workhorse.contracts.json_values import NotJSON, TooLarge, json_view
from celery_workhorse.contracts.redaction.calls import WRAPPER_TASKS, named_secrets
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.db.settings import sensitive_keys
from celery_workhorse.task import previous_names
from celery_workhorse.task.redacted_output import hides_arguments
from celery_workhorse.task.registry import DECLARED, ContractRegistry
from celery_workhorse.task.sending import ScheduledCall, scheduled_call
from celery_workhorse.upstream.observers import app_of_settings

logger = logging.getLogger(__name__)


def sync_at_start(sender: Any, **_: Any) -> None:
    """Store the app's contracts at ``beat_init``. A conflict fails only the schedules of its own task."""
    registry = ContractRegistry.of(sender.app)
    try:
        sensitive_keys(sender.app.conf)
    except ConfigurationError as error:
        # Celery would log an ordinary error from a receiver, and start a beat that can send nothing.
        raise SystemExit(f"{type(error).__name__}: {error}") from None
    for contract in registry.all_declared():
        try:
            registry.selection(registry.database, contract.task)
        except ContractConflictError as conflict:
            logger.error("%s", conflict)


def send_scheduled_task(
    original: Any, scheduler: Any, entry: Any, producer: Any = None, advance: bool = True, **kwargs: Any
) -> Any:
    """Wraps ``Scheduler.apply_async``, and notes for the send whether the schedule is in the code."""
    configured = (scheduler.app.conf.beat_schedule or {}).get(entry.name) or {}
    in_code = _is_same_call(configured, entry)
    # A scheduler that copies the code's schedule to a database drops the options that it does not know.
    version = (configured.get("options") or {}).get(VERSION) if in_code else None
    if entry.task not in scheduler.app.tasks and (
        task := previous_names.renamed_tasks(scheduler.app).get(entry.task)
    ):
        # The schedule itself keeps the name that it was stored with.
        entry, advance = (
            previous_names.renamed_entry(scheduler.reserve(entry) if advance else entry, task),
            False,
        )
    token = scheduled_call.set(ScheduledCall(entry.task, entry.name, in_code, version))
    try:
        return original(scheduler, entry, producer=producer, advance=advance, **kwargs)
    finally:
        scheduled_call.reset(token)


def _is_same_call(configured: Mapping[str, Any], entry: Any) -> bool:
    if not isinstance(configured, Mapping):
        return False
    written = (configured.get("task"), configured.get("args") or (), configured.get("kwargs") or {})
    try:
        return json_view(written) == json_view((entry.task, entry.args or (), entry.kwargs or {}))
    except (NotJSON, TooLarge):
        # An argument that is not JSON, such as a BeatLazyFunc, can only have come from the code.
        return bool(written[0] == entry.task)


def may_be_sensitive(app: Any, task: str, args: Any, kwargs: Any) -> bool:
    registry = ContractRegistry.of(app)
    contract = registry.declared(task)
    if contract is None and (task in WRAPPER_TASKS or not registry.is_plain(task)):
        return True
    has_match = named_secrets(registry.resolve(ContractHeaders(task)), args or (), kwargs or {})
    return bool(has_match or (contract and contract.sensitive.payload))


def entry_repr(original: Any, entry: Any) -> str:
    """Beat logs its whole schedule. An entry's version may be unknown, so none of its arguments is shown."""
    if may_be_sensitive(entry.app, entry.task, entry.args, entry.kwargs):
        return f"<{type(entry).__name__}: {entry.name} {entry.task}(...) {entry.schedule}>"
    return str(original(entry))


def settings_table(original: Any, settings: Any, with_defaults: bool = False, censored: bool = True) -> Any:
    """Wraps ``Settings.table``, which is what ``inspect conf`` and ``celery report`` show."""
    app, table = app_of_settings(settings), original(settings, with_defaults, censored)
    for key, schedule in table.items():
        if censored and key.lower().endswith("beat_schedule") and isinstance(schedule, Mapping):
            table[key] = {name: _redacted_entry(app, entry) for name, entry in schedule.items()}
    return table


def _redacted_entry(app: Any, entry: Any) -> Any:
    if not isinstance(entry, Mapping):
        return entry
    is_sensitive = may_be_sensitive(app, str(entry.get("task")), entry.get("args"), entry.get("kwargs"))
    hidden = ("args", "kwargs") if is_sensitive else ()
    shown = {field: value for field, value in entry.items() if field not in hidden}
    if isinstance(options := shown.get("options"), Mapping):
        shown["options"] = {name: "..." if name in signatures.LINKS else options[name] for name in options}
    return shown


def add_periodic_task(
    original: Any,
    app: Any,
    schedule: Any,
    sig: Any,
    args: Any = (),
    kwargs: Any = (),
    name: Any = None,
    **options: Any,
) -> Any:
    """Celery names an entry by its signature's repr. Number those that differ only in a hidden value."""
    if not isinstance(sig, Signature) and getattr(sig, DECLARED, None) is not None:
        sig = sig.signature()
    if name is None and isinstance(sig, Signature):
        whole = sig.clone(args, kwargs or {})
        if any(hides_arguments(app, task) for task in signatures.tasks_in(whole)):
            calls = vars(app).setdefault("_workhorse_periodic_calls", {}).setdefault(repr(whole), [])
            if (whole.args, whole.kwargs) not in calls:
                calls.append((whole.args, whole.kwargs))
            if number := calls.index((whole.args, whole.kwargs)):
                name = f"{whole!r} #{number + 1}"
    return original(app, schedule, sig, args, kwargs, name, **options)
