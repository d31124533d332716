"""``celery workhorse queues``."""

from collections.abc import Sequence

import click

from celery_workhorse.admin import queues as api
from celery_workhorse.admin.text import duration
from celery_workhorse.cli import options, output
from celery_workhorse.cli.context import admin_of
from celery_workhorse.store.admin.queues import Queue


@click.group()
def queues() -> None:
    """List, pause and resume queues."""


@queues.command("list")
@options.as_json
@click.pass_context
def list_(ctx: click.Context, as_json: bool) -> None:
    """List each queue's depth, waiting time and consumers."""
    found = api.listing(admin_of(ctx))
    if as_json:
        output.print_json({"queues": found})
    else:
        print_queues(found)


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
