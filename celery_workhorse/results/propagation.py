"""When a task does not succeed, gives a final state to all that waits for it, at any depth.

Celery fails the next steps of a chain, but not the tasks inside them, and not after a revoke. It also
leaves a chord waiting for a member that is itself a chain or a chord.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from celery import states, uuid
from celery.app.task import Context
from kombu.utils.functional import maybe_list

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.signatures import CONTAINERS, Signature

# What walking a signature raises when it does not have the shape of one.
_MALFORMED = (AttributeError, KeyError, RecursionError, TypeError)


def without_follow_ups(request: Any) -> Any:
    """A copy for Celery's own handling, which would otherwise count a chord's member a second time."""
    if not (getattr(request, "chain", None) or getattr(request, "callbacks", None)):
        return request
    copy = object.__new__(type(request))
    vars(copy).update(vars(request), chain=None, callbacks=None)
    return copy


def end_follow_ups(
    backend: Any, request: Any, error: BaseException, state: str, traceback: Any = None
) -> None:
    """For the chain steps and the callbacks that a task would have sent."""
    waiting = [*_listed(getattr(request, "chain", None)), *_listed(getattr(request, "callbacks", None))]
    _end_unsent(backend, waiting, error, state, traceback)


def fail_chord_body(original: Any, backend: Any, callback: Any, exc: Any = None) -> Any:
    """``original`` is the backend's ``chord_error_from_stack``, which fails only the body's own id."""
    options = dict(callback.options)
    if errbacks := _listed(options.get("link_error")):
        # Celery also links an outer chord's errback here, because its own backends never fail that chord.
        of_outer_chords = _errbacks_of_chords_around(callback)
        callback.options["link_error"] = [errback for errback in errbacks if errback not in of_outer_chords]
    callback.options.pop("chain", None)
    # A chain has no id of its own, and before 5.7 Celery then fails to store the error.
    callback.options["task_id"] = callback.options.get("task_id") or uuid()
    try:
        info = original(callback, exc)
    finally:
        callback.options.update({name: options[name] for name in ("chain", "link_error") if name in options})
    if error := exc or getattr(info, "exception", None):
        _end_unsent(backend, [callback], error, states.FAILURE, None, keep_final=True)
    return info


def _errbacks_of_chords_around(body: Signature) -> list[Any]:
    errbacks = []
    with contextlib.suppress(*_MALFORMED):
        for signature in (body, *_listed(body["options"].get("chain"))):
            for member in _chord_members(signature, None):
                errbacks += _listed(member.chord["options"].get("link_error"))
    return errbacks


def _end_unsent(
    backend: Any,
    waiting: list[Any],
    error: BaseException,
    state: str,
    traceback: Any,
    *,
    keep_final: bool = False,
) -> None:
    """Each signature in ``waiting`` will never be sent. With ``keep_final``, some have ended already."""
    requests, members = [], []
    for signature in waiting:
        with contextlib.suppress(*_MALFORMED):
            for part in _parts(signature):
                options = part.get("options") or {}
                waiting += [*_listed(options.get("link")), *_listed(options.get("chain"))]
                if part.get("subtask_type") not in CONTAINERS and options.get("task_id"):
                    requests.append(_request(part))
            members += _chord_members(signature, None)
    for request in requests:
        if _stores_errors(backend.app, request) and not (keep_final and _is_final(backend, request.id)):
            backend.store_result(request.id, error, state, traceback=traceback, request=request)
    for number, request in enumerate(members):
        # Only a signature that was never frozen has no id. It still counts as one member.
        request.id = request.id or f"unsent-{request.group_index}-{number}"
        backend.on_chord_part_return(request, state, error)


def _listed(value: Any) -> list[Any]:
    return [item for item in maybe_list(value) or () if signatures.is_signature(item)]


def _members_of(container: Signature, field: str) -> list[Any]:
    value = container["kwargs"].get(field)
    return [value] if isinstance(value, Mapping) else list(value or ())


def _parts(signature: Signature) -> Iterator[Signature]:
    """The signature, and all that are inside it."""
    yield signature
    if signature.get("subtask_type") in CONTAINERS:
        for field in ("tasks", "header", "body"):
            for member in _members_of(signature, field):
                yield from _parts(member)


def _chord_members(signature: Signature, outer: Mapping[str, Any] | None) -> list[Any]:
    """The requests of the tasks that would have returned the signature's result to a chord around it."""
    options = signature.get("options") or {}
    if options.get("chord") and options.get("group_id"):
        outer = options
    kind = signature.get("subtask_type")
    if kind not in CONTAINERS:
        if outer is None:
            return []
        return [_request(signature, chord=outer["chord"], group=outer["group_id"])]
    inner: Iterable[Signature] = _members_of(signature, "body" if kind == "chord" else "tasks")
    if kind == "chain":
        # Celery skips an empty group at a chain's end.
        inner = [
            step for step in inner if any(part.get("subtask_type") not in CONTAINERS for part in _parts(step))
        ][-1:]
    return [request for member in inner for request in _chord_members(member, outer)]


def _request(signature: Signature, **fields: Any) -> Any:
    """What Celery itself makes of a step that it fails."""
    options = signature.get("options") or {}
    request = Context(signature)
    request.update(options)
    request.update({"id": options.get("task_id"), "group": options.get("group_id"), **fields})
    return request


def _stores_errors(app: Any, request: Any) -> bool:
    task = app.tasks.get(request.task)
    return task is None or not task.ignore_result or bool(task.store_errors_even_if_ignored)


def _is_final(backend: Any, task_id: str) -> bool:
    return backend.get_state(task_id) in states.READY_STATES
