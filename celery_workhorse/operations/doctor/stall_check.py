"""``doctor``'s check for a queue that has live consumers and still does not move."""

import time
from collections.abc import Iterator, Sequence

from celery_workhorse.db.database import Database
from celery_workhorse.operations.doctor import stall_sql
from celery_workhorse.operations.doctor.findings import Finding
from celery_workhorse.operations.errors import NextStep
from celery_workhorse.operations.queues.sql import Queue
from celery_workhorse.operations.text import counted, duration

# An idle worker takes a message at its next poll at the latest.
_WATCH_SECONDS = 5
_WATCH_POLLS = 3

# Busy workers get as long as the default lease gives a lost one.
_BUSY_SECONDS = 30


def stalled(database: Database, queues: Sequence[Queue]) -> Iterator[Finding]:
    consumed = {queue.queue for queue in queues if queue.consumers and not queue.paused}
    heads = [head for head in stall_sql.heads(database) if head.queue in consumed]
    moves, held = stall_sql.last_moves(database), stall_sql.held(database)
    # For how long each queue has had something waiting and has not moved.
    still: dict[str, float] = {}
    for queue, _, _, waited in heads:
        seconds = min(waited, moves[queue].seconds_ago) if queue in moves else waited
        if queue not in held or seconds >= _BUSY_SECONDS:
            still[queue] = max(seconds, still.get(queue, 0))
    watch = max(_WATCH_SECONDS, _WATCH_POLLS * database.options.poll_seconds)
    deadline = time.monotonic() + watch
    while still and time.monotonic() < deadline:
        time.sleep(0.25)
        moved = {head.queue for head in stall_sql.changed(database, heads)}
        for queue, move in stall_sql.last_moves(database).items():
            if queue not in moves or move.at > moves[queue].at:
                moved.add(queue)
        still = {queue: seconds for queue, seconds in still.items() if queue not in moved}
    # A worker may have found meanwhile that a limit holds them back, which changes no message.
    waiting = {head.queue for head in stall_sql.heads(database)} if still else set()
    for queue in sorted(still.keys() & waiting):
        yield _finding(queue, still[queue] + watch, held.get(queue))
    yield from _behind_full_limits(database, consumed - waiting)


def _behind_full_limits(database: Database, queues: set[str]) -> Iterator[Finding]:
    """A rate frees its slots by itself. A concurrency limit does not, while the tasks in them hang."""
    moves = stall_sql.last_moves(database)
    for queue, limit in sorted(stall_sql.full_limits(database).items()):
        seconds = min(limit.seconds, moves[queue].seconds_ago) if queue in moves else limit.seconds
        if queue in queues and seconds >= _BUSY_SECONDS:
            yield Finding(
                "stalled",
                f"{_start(queue, seconds)} They wait for the concurrency limit {limit.name}, whose oldest "
                f"slot is held by {limit.task}[{limit.task_id}].",
                "If that task hangs, restart its worker, and give it a time limit. If it is only slow, the "
                "limit is doing its job.",
                [NextStep("show_task", limit.task_id)],
            )


def _start(queue: str, seconds: float) -> str:
    return f"The queue {queue!r} has messages waiting, and has not moved for {duration(seconds)}."


def _finding(queue: str, seconds: float, held: stall_sql.Held | None) -> Finding:
    start = _start(queue, seconds)
    if held and held.longest_seconds is not None:
        return Finding(
            "stalled",
            f"{start} Its workers are running {counted(held.running, 'task')}; the longest, "
            f"{held.longest_task}, has run for {duration(held.longest_seconds)}.",
            "If those tasks hang, restart their workers, and give the tasks a time limit. "
            "If they are only slow, add workers.",
        )
    doing = f"hold {counted(held.claimed, 'message')} and start none" if held else "take nothing"
    return Finding(
        "stalled",
        f"{start} Its workers are live, but {doing}.",
        "Read their logs, and restart them. A task's rate_limit can cause this too, and so can a transaction "
        "that has locked the messages' rows.",
    )
