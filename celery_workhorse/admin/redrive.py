"""Sending dead letters again, with the body and the version that they were first sent with."""

import contextlib
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from typing import Any, NamedTuple, TypeGuard

from celery_workhorse.admin import dead_letters, decoding
from celery_workhorse.admin.context import Admin
from celery_workhorse.admin.dead_letters import DeadLetterSelection, Progress
from celery_workhorse.admin.text import moment
from celery_workhorse.contracts import signatures
from celery_workhorse.message import TaskMessage, UndecodableError
from celery_workhorse.store.admin import dead_letters as stored
from celery_workhorse.store.admin import queues, statements
from celery_workhorse.store.connection import Connection

# A report names this many of the letters that it leaves, and counts them all.
NAMED = 100

_ENDED_CHORD = "Its chord has already failed. Redrive it detached (--detached) to run it without the chord."


class SkippedMessage(NamedTuple):
    id: str
    reason: str


class Report(NamedTuple):
    redriven: int
    left: int
    reasons: list[SkippedMessage]


class _Member(NamedTuple):
    group_id: str
    task_id: str
    # False if it may belong to a plain group: then the chord table decides.
    certain: bool


class _Plan(NamedTuple):
    id: str
    copies: list[stored.RedrivenMessage]
    # Its own result, and those of the chain steps that failed with it.
    results: list[str]
    members: list[_Member]


class _CannotRedrive(Exception):
    pass


def redrive(
    admin: Admin,
    selection: DeadLetterSelection,
    *,
    detached: bool = False,
    dry_run: bool = False,
    progress: Progress = int,
) -> Report:
    """Each batch is one transaction, so an interrupted run can be repeated."""
    redriven, left = 0, 0
    reasons: list[SkippedMessage] = []
    for batch in dead_letters.batches(admin, selection, progress):
        with _transactions(admin) as (broker, backend):
            letters = stored.letters(broker, batch, lock=not dry_run)
            plans, refused = _plans(broker, letters)
            groups = sorted({member.group_id for plan in plans for member in plan.members})
            waiting = stored.chords(backend, groups, lock=not dry_run) if groups else {}
            if not detached:
                refused += [SkippedMessage(plan.id, _ENDED_CHORD) for plan in plans if _ended(plan, waiting)]
                plans = [plan for plan in plans if not _ended(plan, waiting)]
            if plans and not dry_run:
                _carry_out(admin, broker, backend, plans, waiting)
                dead_letters.record(admin, broker, "redrive", [plan.id for plan in plans], detached=detached)
        redriven += len(plans)
        left += len(refused)
        reasons += refused[: NAMED - len(reasons)]
    return Report(redriven, left, reasons)


@contextlib.contextmanager
def _transactions(admin: Admin) -> Iterator[tuple[Connection, Connection]]:
    """Of two, the results' commits first, so that the outcome which is cleared is never the new one."""
    with statements.transaction(admin.database) as broker:
        if admin.results is admin.database:
            yield broker, broker
        else:
            with statements.transaction(admin.results) as backend:
                yield broker, backend


def _ended(plan: _Plan, waiting: dict[str, bool]) -> list[str]:
    return [m.group_id for m in plan.members if not waiting.get(m.group_id, not m.certain)]


def _carry_out(
    admin: Admin, broker: Connection, backend: Connection, plans: Sequence[_Plan], waiting: dict[str, bool]
) -> None:
    if rejoining := [member[:2] for plan in plans for member in plan.members if waiting.get(member.group_id)]:
        stored.await_again(backend, rejoining)
    if ended := [group_id for plan in plans for group_id in _ended(plan, waiting)]:
        stored.keep_ended(backend, ended)
    stored.reopen_results(backend, [task_id for plan in plans for task_id in plan.results])
    copies = [copy for plan in plans for copy in plan.copies]
    stored.redrive(broker, copies)
    if admin.database.options.notify:
        for queue in {copy.queue for copy in copies}:
            queues.wake(broker, queue)


def _plans(
    broker: Connection, letters: Sequence[stored.DeadLetterRow]
) -> tuple[list[_Plan], list[SkippedMessage]]:
    plans, refused = [], []
    for letter in letters:
        name = dead_letters.id_of(letter.letter_id, letter.task_id)
        try:
            plans.append(_plan(broker, name, letter))
        except (_CannotRedrive, UndecodableError) as obstacle:
            refused.append(SkippedMessage(name, str(obstacle)))
    return plans, refused


def _plan(broker: Connection, name: str, letter: stored.DeadLetterRow) -> _Plan:
    message = TaskMessage.stored(letter.envelope, letter.body)
    exchange = message.envelope.get("exchange")
    now = datetime.now(timezone.utc)
    if letter.reason == "chord_too_large":
        raise _CannotRedrive("It lacks the results of its chord's members. Send the chord again.")
    # A worker would revoke it, and the letter would be gone.
    if (expires := message.time("expires")) and expires <= now:
        raise _CannotRedrive(f"It expired at {moment(expires)}, so no worker would run it.")
    targets = [letter.queue]
    if letter.reason == "unroutable":
        targets = stored.route(broker, str(exchange), letter.queue)
        if not targets:
            raise _CannotRedrive(f"Still no queue is bound to exchange {exchange!r} for {letter.queue!r}.")
    envelope = b""
    if message.headers.get("retries"):
        # Or its first error would end it again.
        envelope = message.envelope_with({"retries": 0}).encode()
    eta = message.time("eta")
    due_at = eta if eta and eta > now else None
    copies = [stored.RedrivenMessage(letter.letter_id, queue, due_at, envelope) for queue in targets]
    if letter.task_id is None:
        return _Plan(name, copies, [], [])
    plan = _Plan(name, copies, [letter.task_id], [])
    in_chord = False
    # A body that cannot be read here is sent all the same; the worker may be able to.
    with contextlib.suppress(UndecodableError, *decoding.MALFORMED):
        embedded = message.parts[2]
        in_chord = bool(embedded.get("chord"))
        _add_chain(plan, embedded.get("chain") or [])
    if _is_id(message.group_id):
        plan.members.append(_Member(message.group_id, letter.task_id, in_chord))
    return plan


def _add_chain(plan: _Plan, steps: list[Any]) -> None:
    """Celery has failed the later steps too, and where the last one is a chord's member, that member."""
    for step in [*steps, *signatures.tasks_in(steps)]:
        options = step.get("options") or {}
        if _is_id(task_id := options.get("task_id")):
            plan.results.append(task_id)
            if options.get("chord") and _is_id(options.get("group_id")) and any(step is s for s in steps):
                plan.members.append(_Member(options["group_id"], task_id, True))


def _is_id(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and bool(value) and value.isprintable()
