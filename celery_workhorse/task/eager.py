"""Eager mode: results are redacted as a backend would, but only once no later step needs them."""

import dataclasses
from contextvars import ContextVar
from typing import Any

from celery.result import EagerResult

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.headers import ContractHeaders
from celery_workhorse.contracts.redaction.by_key import remove
from celery_workhorse.contracts.sensitive import Keys, Sensitive
from celery_workhorse.task.call_secrets import secrets_of
from celery_workhorse.task.requests import fields_of, redacted_call, sensitive_of
from celery_workhorse.upstream.canvas import set_eager_value
from celery_workhorse.upstream.sending import represent


@dataclasses.dataclass
class _Run:
    """The outermost eager call, with all that runs inside it."""

    results: dict[int, Any] = dataclasses.field(default_factory=dict)
    keys: dict[str, Keys] = dataclasses.field(default_factory=dict)
    all_keys: Keys = frozenset()
    # By task name: the signatures that get its result as it is, and those that get it in a list.
    later_steps: dict[str, tuple[list[Any], list[Any]]] = dataclasses.field(default_factory=dict)


_run: ContextVar[_Run | None] = ContextVar("eager_run", default=None)


def apply(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps ``apply`` of tasks, chains and chords, which read one step's result to call the next."""
    outer = _run.get()
    run = outer or _Run()
    token = _run.set(run)
    try:
        result = original(*args, **kwargs)
    finally:
        _run.reset(token)
    if isinstance(result, EagerResult) and result.id in run.keys:
        run.results[id(result)] = result
    if outer is None:
        for each in run.results.values():
            if each.successful():
                set_eager_value(each, remove(run.keys[each.id], each.result))
    return result


def note_later_step(before: Any, after: Any, *, in_list: bool) -> None:
    """An eager request does not say what follows it in a chain or a chord."""
    run = _run.get() or _Run()
    for name in {task["task"] for task in signatures.last_tasks(before)}:
        run.later_steps.setdefault(name, ([], []))[in_list].append(after)


def later_steps(name: str) -> tuple[list[Any], list[Any]]:
    return (_run.get() or _Run()).later_steps.get(name, ([], []))


def start(task: Any, request: Any) -> None:
    """Do for an eager task what a producer does for a message."""
    run = _run.get() or _Run()
    if run.all_keys:
        headers = ContractHeaders.read(task.name, fields_of(request)).with_sensitive(
            Sensitive(inherited=run.all_keys)
        )
        vars(request).update(headers.fields)
    sensitive = sensitive_of(task.app, request)
    if sensitive is None and not secrets_of(task.app, request).has_match:
        return
    request.argsrepr, request.kwargsrepr = represent(task.app, *redacted_call(task.app, request))
    if sensitive and sensitive.result:
        run.keys[request.id] = sensitive.result | run.keys.get(request.id, frozenset())
        run.all_keys |= sensitive.result
