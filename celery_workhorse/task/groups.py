"""Enqueues all the members of a group or none, and passes their sensitive result keys to a chord's body."""

from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from celery import group
from celery.canvas import maybe_signature

from celery_workhorse.broker import publishing
from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.headers import ContractHeaders
from celery_workhorse.contracts.redaction.calls import result_keys
from celery_workhorse.contracts.sensitive import Keys
from celery_workhorse.contracts.signatures import MAPS, Signature, Supplied
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.protocols import is_our_backend
from celery_workhorse.task import call_origin, eager_checks, embedded_signatures, sending, tagging
from celery_workhorse.task.registry import EMBEDDED_SECONDS, ContractRegistry
from celery_workhorse.upstream import canvas, results

# True while the members of an enclosing group are being sent, after they have all been checked.
# It cannot be an argument: Celery calls the nested groups, and would copy an option into their messages.
_already_checked: ContextVar[bool] = ContextVar("checked", default=False)


class _Members:
    """The members of a group, with what the group passes to each."""

    def __init__(
        self, app: Any, tasks: Any, args: Any, kwargs: Any, options: Mapping[str, Any], *, eager: bool
    ) -> None:
        self.registry = ContractRegistry.of(app)
        self.database: Database | None = None if eager else self.registry.database
        self.tasks = tasks.tasks if isinstance(tasks, group) else tasks
        self.args, self.kwargs, self.options = tuple(args or ()), dict(kwargs or {}), options
        self.streaming = canvas.is_streaming(self.tasks) and not self._has_contract(
            canvas.produced(self.tasks)
        )
        if not self.streaming:
            # This runs a generator to its end now, so that its code does not run inside the batch.
            len(self.tasks)

    def _has_contract(self, members: Any) -> bool:
        for task in signatures.tasks_in(members):
            name = signatures.map_target(task["kwargs"])["task"] if task["task"] in MAPS else task["task"]
            if self.registry.selection(self.database, name, EMBEDDED_SECONDS).contract is not None:
                return True
        return False

    def send(self, publish: Callable[[], Any], check_rest: Callable[[list[Any]], object]) -> Any:
        if self.streaming:
            canvas.reroute(self.tasks, lambda members: self._stream_until_contract(members, check_rest))
            return publish()
        if self.database is not None:
            with publishing.batch():
                return publish()
        if not _already_checked.get():
            self.check(self.tasks)
        token = _already_checked.set(True)
        try:
            return publish()
        finally:
            _already_checked.reset(token)

    def _stream_until_contract(
        self, members: Iterator[Any], check: Callable[[list[Any]], object]
    ) -> Iterator[Any]:
        for member in members:
            if self._has_contract(member):
                rest = [member, *members]
                check(rest)
                yield from rest
                return
            yield member

    def check(self, members: Any) -> None:
        """Raise the error that publishing the members would raise, before any of them is sent or run."""
        first = {id(task) for task in signatures.first_tasks(members)}
        stamp_version = embedded_signatures.version_stamper(self.registry, self.database)

        def visit(task: Signature, supplied: Supplied) -> Signature:
            if id(task) not in first or supplied is None:
                stamp_version(task, supplied)
                return task
            args, kwargs = task.get("args") or (), task.get("kwargs") or {}
            if not task.get("immutable"):
                args, kwargs = (*self.args, *args), {**kwargs, **self.kwargs}
            options = {**(task.get("options") or {}), **self.options}
            call = sending.stated_call(task["task"], args, kwargs, options)
            sending.prepare(self.registry, self.database, call, options)
            return task

        signatures.rewrite(members, visit, len(self.args))

    def result_keys(self, members: Any) -> Keys:
        def resolve(headers: ContractHeaders) -> ContractHeaders:
            # Stamped headers already hold the stored keys, so continuing a canvas needs no query.
            database = None if headers.continues else self.database
            contract = self.registry.selection(database, headers.task, EMBEDDED_SECONDS).contract
            return headers if contract is None else headers.with_sensitive(contract.sensitive)

        return frozenset(
            key
            for task in signatures.last_tasks(members)
            for key in result_keys(resolve(signatures.headers_of(task)), task.get("kwargs") or {}, resolve)
        )


def apply_group_async(
    original: Any, self: Any, args: Any = None, kwargs: Any = None, *more: Any, **options: Any
) -> Any:
    if self.app.conf.task_always_eager:
        return original(self, args, kwargs, *more, **options)
    members = _Members(self.app, self.tasks, args, kwargs, {**self.options, **options}, eager=False)
    # Someone may hold the ids of a frozen group's members, so each of those must get a task of its own.
    is_frozen = "task_id" in self.options
    calls = None if is_frozen else call_origin.PlainGroup(has_own_batch=not publishing.is_in_batch())
    token = call_origin.plain_group.set(calls)
    try:
        result = members.send(lambda: original(self, args, kwargs, *more, **options), members.check)
    finally:
        call_origin.plain_group.reset(token)
    if calls is not None and calls.unsettled:
        with self.app.producer_or_acquire(options.get("producer")) as producer:
            for own_id, settle in calls.unsettled:
                if (holder := settle(producer)) is not None:
                    calls.repeats[own_id] = holder
    if calls is not None and calls.repeats:
        results.point_members_at_first_calls(result, calls.repeats)
    return result


def apply_group(original: Any, self: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
    members = _Members(self.app, list(self.tasks), args, kwargs, {**self.options, **options}, eager=True)
    members.check(members.tasks)
    eager_checks.check_members(self.app, members.tasks)
    return original(self, args, kwargs, **options)


def run_chord(
    original: Any,
    self: Any,
    header: Any,
    body: Any,
    partial_args: Any,
    app: Any = None,
    *more: Any,
    **options: Any,
) -> Any:
    app = app or self.app
    members = _Members(
        app,
        header,
        partial_args,
        options.get("kwargs"),
        {**header.options, **self.options, **options},
        eager=app.conf.task_always_eager,
    )

    def checked_keys(tasks: Any) -> Keys:
        keys = members.result_keys(tasks)
        if keys:
            _require_real_results(app.backend, tasks)
        return keys

    def check_rest(rest: list[Any]) -> None:
        checked_keys(rest)
        members.check(rest)

    if members.streaming:
        # The body is sent with the first member, before the others are known.
        keys = frozenset(
            key for contract in members.registry.all_declared() for key in contract.sensitive.result
        )
    else:
        keys = checked_keys(members.tasks)
    # The body is stamped here, because a backend keeps a copy of the body or sends it as an argument.
    stamped = signatures.rewrite(
        body, embedded_signatures.version_stamper(members.registry, members.database), 1
    )
    if keys:
        stamped = signatures.inherit_sensitive_keys(stamped, keys)
    if members.database and not (members.streaming or is_our_backend(app.backend)):
        stamped = tagging.with_tags_of_members(
            members.registry, stamped, members.tasks, members.args, members.options
        )
    if stamped is not body:
        body = maybe_signature(stamped, app=app)
    with call_origin.sending_chord():
        return members.send(
            lambda: original(self, header, body, partial_args, app, *more, **options), check_rest
        )


def _require_real_results(backend: Any, members: Any) -> None:
    """Most backends build a body's argument from the stored results, which lack the sensitive keys."""
    if is_our_backend(backend):
        return
    is_redis = any(cls.__module__ == "celery.backends.redis" for cls in type(backend).__mro__)
    if not is_redis or any(map(_ends_in_group, members)):
        cause = ", because a member ends in a group" if is_redis else ""
        raise ConfigurationError(
            f"A member of this chord has sensitive result keys, and {type(backend).__name__} would give "
            f"the body its result without them{cause}. Use the workhorse:// result backend."
        )


def _ends_in_group(member: Any, nested: bool = False) -> bool:
    kind, parts = member.get("subtask_type"), member.get("kwargs")
    if kind == "chord":
        return _ends_in_group(parts["body"], nested=True)
    if kind == "chain":
        return bool(parts["tasks"]) and _ends_in_group(parts["tasks"][-1], nested=True)
    # A group that is itself a member is unrolled into the header.
    return kind == "group" and (nested or any(map(_ends_in_group, parts["tasks"])))
