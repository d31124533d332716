"""Sending dead letters again, with the body and the version that they were first sent with."""

import contextlib
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Any, NamedTuple

from celery_workhorse.contracts import signatures
from celery_workhorse.db.chords import KEPT
from celery_workhorse.db.connection import Connection, Runner
from celery_workhorse.message import TaskMessage, UndecodableError
from celery_workhorse.operations import decoding, selections
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.dead_letters import dead_letters, failed_chords_sql
from celery_workhorse.operations.dead_letters import sql as stored
from celery_workhorse.operations.decoding import is_id
from celery_workhorse.operations.errors import NextStep, OperationError, SkippedMessage
from celery_workhorse.operations.queues import sql
from celery_workhorse.operations.selections import Progress, Selection
from celery_workhorse.operations.text import moment

# A report names this many of the letters that it leaves, and counts them all.
NAMED = 100

_ENDED_CHORD = "Its chord has already failed."
_NOT_KEPT = (
    "Its chord cannot be resumed, because the other members' results were not kept. It can be sent again."
)
_NO_LETTER = "Its chord cannot be resumed, because the member {} has failed too and has no dead letter."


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
    # The chord members that its message says it is, or leads to.
    members: list[_Member]
    # Those whose failure is recorded as due to it, also through a chord inside another.
    caused: list[_Member]


class _CannotRedrive(OperationError):
    pass


def redrive(
    admin: Admin,
    selection: Selection,
    *,
    detached: bool = False,
    resume_chord: bool = False,
    dry_run: bool = False,
    progress: Progress = int,
) -> Report:
    """Each batch, and each resumed chord, is one transaction, so an interrupted run can be repeated."""
    redriven, left = 0, 0
    reasons: list[SkippedMessage] = []
    # The tasks of each chord that has been tried, with the reason why it was not resumed, if any.
    tried: dict[str, _CannotRedrive | None] = {}
    for batch in selections.batches(admin, selection, progress):
        with dead_letters.transactions(admin) as (broker, backend):
            letters = stored.letters(broker, batch, lock=not dry_run)
            plans, refused = _plans(broker, letters)
            waiting = _chords_of(backend, plans, lock=not dry_run)
            stranded = [] if detached else [plan.id for plan in plans if _ended(plan, waiting)]
            plans = [plan for plan in plans if detached or not _ended(plan, waiting)]
            if plans and not dry_run:
                _carry_out(admin, broker, backend, plans, waiting, selection, detached=detached)
        redriven += len(plans)
        for task_id in stranded:
            if resume_chord and task_id not in tried:
                redriven += _resume(admin, selection, task_id, tried, dry_run)
            detach = NextStep("detach", task_id)
            if not resume_chord:
                refused.append(
                    SkippedMessage(task_id, _ENDED_CHORD, [NextStep("resume_chord", task_id), detach])
                )
            elif obstacle := tried[task_id]:
                refused.append(SkippedMessage(task_id, str(obstacle), [*obstacle.next_steps, detach]))
        left += len(refused)
        reasons += refused[: NAMED - len(reasons)]
    return Report(redriven, left, reasons)


def _resume(
    admin: Admin, selection: Selection, task_id: str, tried: dict[str, _CannotRedrive | None], dry_run: bool
) -> int:
    """Reopen the chords that this task has failed, and send all their failed members, or do nothing."""
    task_ids = {task_id}
    try:
        with dead_letters.transactions(admin) as (broker, backend):
            kept, task_ids = failed_together(backend, [task_id])
            found = stored.summaries(broker, stored.Filter(task_ids=sorted(task_ids)))
            letters = stored.letters(broker, [row.letter_id for row in found], lock=not dry_run)
            if not kept or failed_chords_sql.resumable(backend, kept, lock=not dry_run) != set(kept):
                raise _CannotRedrive(_NOT_KEPT)
            dead = {letter.task_id for letter in letters}
            for member, cause in failed_chords_sql.causes(backend, kept):
                if cause not in dead:
                    raise _CannotRedrive(
                        _NO_LETTER.format(member), next_steps=[NextStep("show_task", member)]
                    )
            plans, refused = _plans(broker, letters, with_chord_bodies=True)
            if refused:
                raise _CannotRedrive(
                    f"Its chord cannot be resumed without {refused[0].id}. {refused[0].reason}",
                    next_steps=[NextStep("show_task", refused[0].id)],
                )
            if not dry_run:
                failed_chords_sql.reopen(backend, kept)
            waiting = _chords_of(backend, plans, lock=not dry_run)
            waiting.update({stored_id.removeprefix(KEPT): True for stored_id in kept})
            if any(_ended(plan, waiting) for plan in plans):
                raise _CannotRedrive(_NOT_KEPT)
            if not dry_run:
                _carry_out(admin, broker, backend, plans, waiting, selection, resume_chord=True)
    except _CannotRedrive as obstacle:
        tried.update(dict.fromkeys(task_ids, obstacle))
        return 0
    tried.update(dict.fromkeys(task_ids))
    return len(plans)


def failed_together(backend: Runner, first: Sequence[str]) -> tuple[list[str], set[str]]:
    """The kept chords that these have failed, at any depth, and all the tasks that have failed those."""
    kept: set[str] = set()
    task_ids = set(first)
    while (
        more := {f.stored_id for f in failed_chords_sql.failures(backend, list(task_ids)) if f.has_ended}
        - kept
    ):
        kept |= more
        task_ids.update(cause for _, cause in failed_chords_sql.causes(backend, list(more)) if cause)
    return sorted(kept), task_ids


def _chords_of(backend: Connection, plans: Sequence[_Plan], *, lock: bool) -> dict[str, bool]:
    """Notes in each plan the failures that its task has caused. Tells which of their chords still wait."""
    by_id = {plan.id: plan for plan in plans}
    for failure in failed_chords_sql.failures(backend, list(by_id)):
        by_id[failure.task_id].caused.append(_Member(failure.group_id, failure.member_id, True))
    groups = sorted({member.group_id for plan in plans for member in plan.members + plan.caused})
    return stored.chords(backend, groups, lock=lock) if groups else {}


def _ended(plan: _Plan, waiting: dict[str, bool]) -> list[str]:
    return [m.group_id for m in plan.members + plan.caused if not waiting.get(m.group_id, not m.certain)]


def _carry_out(
    admin: Admin,
    broker: Connection,
    backend: Connection,
    plans: Sequence[_Plan],
    waiting: dict[str, bool],
    selection: Selection,
    **detail: bool,
) -> None:
    # A chord further out must not wait again for the body of an inner one that stays failed.
    members = (m for plan in plans for m in plan.members + ([] if _ended(plan, waiting) else plan.caused))
    if rejoining := [member[:2] for member in members if waiting.get(member.group_id)]:
        stored.await_again(backend, rejoining)
    if ended := [group_id for plan in plans for group_id in _ended(plan, waiting)]:
        stored.keep_ended(backend, ended)
    failed_chords_sql.forget(backend, [plan.id for plan in plans])
    stored.reopen_results(backend, [task_id for plan in plans for task_id in plan.results])
    copies = [copy for plan in plans for copy in plan.copies]
    stored.redrive(broker, copies)
    selections.record(admin, broker, "redrive", [plan.id for plan in plans], of=selection, **detail)
    if admin.database.options.notify:
        for queue in {copy.queue for copy in copies}:
            sql.wake(broker, queue)


def _plans(
    broker: Connection, letters: Sequence[stored.DeadLetterRow], *, with_chord_bodies: bool = False
) -> tuple[list[_Plan], list[SkippedMessage]]:
    plans, refused = [], []
    for letter in letters:
        name = dead_letters.id_of(letter.letter_id, letter.task_id)
        try:
            plans.append(_plan(broker, name, letter, with_chord_bodies))
        except (_CannotRedrive, UndecodableError) as obstacle:
            refused.append(SkippedMessage(name, str(obstacle)))
    return plans, refused


def _plan(broker: Connection, name: str, letter: stored.DeadLetterRow, with_chord_bodies: bool) -> _Plan:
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
        return _Plan(name, copies, [], [], [])
    plan = _Plan(name, copies, [letter.task_id], [], [])
    in_chord = False
    # A body that cannot be read here is sent all the same; the worker may be able to.
    with contextlib.suppress(UndecodableError, *decoding.MALFORMED):
        embedded = message.parts[2]
        in_chord = bool(embedded.get("chord"))
        _add_chain(plan, embedded.get("chain") or [])
        if with_chord_bodies:
            _add_all_that_follows(plan, embedded)
    if is_id(message.group_id):
        plan.members.append(_Member(message.group_id, letter.task_id, in_chord))
    return plan


def _add_chain(plan: _Plan, steps: list[Any]) -> None:
    """Celery has failed the later steps too, and where the last one is a chord's member, that member."""
    for step in [*steps, *signatures.tasks_in(steps)]:
        options = step.get("options") or {}
        if is_id(task_id := options.get("task_id")):
            plan.results.append(task_id)
            if options.get("chord") and is_id(options.get("group_id")) and any(step is s for s in steps):
                plan.members.append(_Member(options["group_id"], task_id, True))


def _add_all_that_follows(plan: _Plan, embedded: dict[str, Any]) -> None:
    """The failure of a chord has failed its body, and all that waited for that."""

    def note(task: signatures.Signature, _: signatures.Supplied) -> signatures.Signature:
        if is_id(task_id := (task.get("options") or {}).get("task_id")):
            plan.results.append(task_id)
        return task

    signatures.rewrite_embedded(embedded, note)
