"""``celery workhorse queues``."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

from celery_workhorse.cli import options, output
from celery_workhorse.cli.context import admin_of
from celery_workhorse.operations.importing.moving import import_queues
from celery_workhorse.operations.importing.report import Report
from celery_workhorse.operations.importing.source import BATCH_MESSAGES
from celery_workhorse.operations.queues import queues as api
from celery_workhorse.operations.queues.sql import Queue
from celery_workhorse.operations.text import counted, duration


@click.group()
def queues() -> None:
    """List, pause, resume and import queues."""


@queues.command("list")
@options.as_json
@click.pass_context
def list_(ctx: click.Context, as_json: bool) -> None:
    """List each queue's depth, waiting time and consumers."""
    admin = admin_of(ctx)
    found, limited = api.listing(admin), api.limited(admin)
    if as_json:
        output.print_json({"queues": found, "limited": limited})
    else:
        print_queues(found)
        print_limited(limited)


@queues.command()
@click.argument("queue")
@click.pass_context
def pause(ctx: click.Context, queue: str) -> None:
    """Stop workers from claiming a queue's messages."""
    if api.set_paused(admin_of(ctx), queue, True):
        output.print_line(f"Paused {queue}. It still takes messages, and those already claimed still run.")
    else:
        output.print_line(f"{queue} was already paused.")


@queues.command()
@click.argument("queue")
@click.pass_context
def resume(ctx: click.Context, queue: str) -> None:
    """Let workers claim a paused queue's messages again."""
    changed = api.set_paused(admin_of(ctx), queue, False)
    output.print_line(f"Resumed {queue}." if changed else f"{queue} was not paused.")


def _json_object(_ctx: click.Context, _parameter: click.Parameter, text: str) -> dict[str, Any]:
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict):
        # Not quoted, because it can hold a password.
        raise click.BadParameter("""It must be a JSON object, such as '{"global_keyprefix": "shop:"}'.""")
    return options


@queues.command("import")
@click.argument("url")
@click.argument("names", metavar="[QUEUE]...", nargs=-1)
@click.option(
    "--transport-options",
    metavar="JSON",
    default="{}",
    callback=_json_object,
    help="The old broker's options, where the app's broker_transport_options no longer has them.",
)
@click.option(
    "--workers-stopped",
    is_flag=True,
    help="Every old worker has exited, so also take from Redis the messages that one may have held.",
)
@options.dry_run
@options.as_json
@click.pass_context
def import_(ctx: click.Context, /, url: str, names: tuple[str, ...], as_json: bool, **choices: Any) -> None:
    """Move the waiting tasks of the Redis or RabbitMQ broker at URL to this one. Exits 1 if any is left.

    It can be stopped at any point and run again.

    It takes what waits when it starts, and leaves a message that it cannot read or that is no task. The
    members of a chord move only if the app keeps the result backend where the chord began.

    On Redis it reads every queue unless you name some, and also the unacknowledged messages that a killed
    worker left. Redis cannot tell whether a worker is alive, so without --workers-stopped it leaves every
    message that a worker has or had. After a kill, the unfinished batch waits in the hash
    _workhorse.import.QUEUE.

    On RabbitMQ it reads the queues that the app names, and Celery's delay queues. It leaves each queue that
    has a consumer. --dry-run only counts, because a look would count as a delivery. A quorum queue counts
    each import as a delivery of what it leaves, and drops a message at its delivery-limit. After a killed
    import, a second message with the same task id, ETA and body may be dropped as a copy.
    """
    done = import_queues(admin_of(ctx), url, names, meter=_progress, **choices)
    if as_json:
        output.print_json(done)
    else:
        _print_import(done, choices["dry_run"])
    ctx.exit(output.PROBLEM if done.reasons else 0)


@contextlib.contextmanager
def _progress(label: str, total: int) -> Iterator[Callable[[int], object]]:
    """An import often runs as a deploy's job, whose log gets a line for each tenth in place of a bar."""
    done = 0

    def print_tenths(count: int) -> None:
        nonlocal done
        before, done = done, done + count
        if 10 * before // total < 10 * done // total:
            output.print_line(f"{label}: {done:,} of {total:,}", stderr=True)

    with output.progress(label, total) as bar:
        yield bar if sys.stderr.isatty() or total <= BATCH_MESSAGES else print_tenths


def _print_import(done: Report, dry_run: bool) -> None:
    output.print_table(
        ("queue", "to move" if dry_run else "moved", "left"), done.queues, empty="No queue was found there."
    )
    output.print_line(
        f"{'Would move' if dry_run else 'Moved'} {counted(done.moved, 'task')} from {done.source}."
    )
    if done.moved_earlier:
        output.print_line(
            f"Removed {done.moved_earlier:,} there that an interrupted import had already moved."
        )
    if done.reasons:
        output.print_line(f"{'Would leave' if dry_run else 'Left'} {counted(done.left, 'message')} there:")
    for queue, messages, task_id, reason in done.reasons:
        example = f" ({'such as ' if messages > 1 else ''}{task_id})" if task_id else ""
        output.print_line(f"  {messages:,} in {queue}{example}: {reason}")
    for warning in done.warnings:
        output.print_line(warning, stderr=True)


def print_queues(found: Sequence[Queue]) -> None:
    output.print_table(
        ("queue", "ready", "scheduled", "blocked", "claimed", "dead", "wait", "consumers", "state"),
        (
            (
                *(queue.queue, queue.ready, queue.scheduled, queue.blocked, queue.claimed, queue.dead),
                duration(queue.wait_seconds) if queue.ready or queue.wait_seconds else None,
                queue.consumers,
                "paused" if queue.paused else "open",
            )
            for queue in found
        ),
        empty="There are no queues.",
    )


def print_limited(limited: Sequence[api.Limited]) -> None:
    if limited:
        output.print_line()
        rows = ((one.queue, one.messages, duration(one.wait_seconds), one.waits_for) for one in limited)
        output.print_table(("queue", "behind a limit", "wait", "the first waits for"), rows, empty="")
