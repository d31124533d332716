"""``celery workhorse tasks pause``, ``resume`` and ``run-now``."""

from collections.abc import Sequence
from typing import Any

import click

from celery_workhorse.cli import bulk, options, output
from celery_workhorse.cli.context import admin_of, operator_of
from celery_workhorse.contracts.tags import Tags, to_column
from celery_workhorse.operations.holding import pauses
from celery_workhorse.operations.holding.held_keys import HeldKeys
from celery_workhorse.operations.operator import Operator
from celery_workhorse.operations.tasks import run_now as making_due
from celery_workhorse.operations.text import counted, moment

_which = options.combine(
    options.text_filter("--task", "NAME", "The calls of this task."),
    options.tag("The calls with this tag. Give it again for more."),
)


@click.command()
@_which
@click.option("--for", "duration", metavar="LENGTH", help="Resume by itself after so long, as in 15m or 1h.")
@options.as_json
@click.pass_context
def pause(
    ctx: click.Context, task: str | None, tags: Tags | None, duration: str | None, as_json: bool
) -> None:
    """Let no worker start the calls of a task, or those with a tag.

    A second pause with the same filter can only lengthen the first. There can be 1,000 pauses at once. A name
    that no worker and no call has had is refused.
    """
    found = Operator(admin_of(ctx)).pause(task=task, tags=tags, duration=duration)
    if as_json:
        output.print_json(found)
    else:
        end = moment(found.until) if found.until else "they are resumed"
        output.print_line(f"Paused {found.what} until {end}. Those that are running will finish.")


@click.command()
@_which
@options.as_json
@click.pass_context
def resume(ctx: click.Context, task: str | None, tags: Tags | None, as_json: bool) -> None:
    """End the pause that has the same filter."""
    operator = Operator(admin_of(ctx))
    was_paused, others = operator.resume(task=task, tags=tags), operator.pauses()
    if as_json:
        output.print_json({"resumed": was_paused, "pauses": others})
    else:
        what = pauses.described(task, tags)
        output.print_line(f"Resumed {what}." if was_paused else f"No pause is for exactly {what}.")
        print_pauses(others)
    # One of those may be the pause that was meant.
    ctx.exit(output.PROBLEM if others and not was_paused else 0)


@click.command("run-now")
@click.argument("ids", metavar="[ID...]", nargs=-1)
@options.filters
@click.option("--state", type=click.Choice(making_due.STATES), help="With retrying, only the retries.")
@click.option("--all", "everything", is_flag=True, help="Every scheduled task.")
@click.option("--yes", is_flag=True, help="Do not ask before acting by filter.")
@options.dry_run
@options.as_json
@click.pass_context
def run_now(
    ctx: click.Context,
    /,
    ids: Sequence[str],
    everything: bool,
    yes: bool,
    dry_run: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    """Make scheduled tasks and retries due at once."""
    bulk.require_one_way("task", ids, everything, filters)
    question = None if yes else "run {} now"
    supervision = bulk.Supervision("Rescheduling", "scheduled task", ids, question=question)
    total = operator_of(ctx, supervision).run_now(*ids, all=everything, dry_run=dry_run, **filters)
    if as_json:
        output.print_json({"made_due": total, "dry_run": dry_run})
    else:
        what = supervision.what if dry_run or not total else counted(total, "task")
        output.print_line(f"{'Would make' if dry_run else 'Made'} {what} due.")


def print_pauses(found: Sequence[pauses.Pause]) -> None:
    if found:
        output.print_line()
        output.print_table(
            ("paused task", "tags", "by", "since", "until"),
            (
                (
                    one.task or "(any)",
                    to_column(one.tags),
                    one.paused_by,
                    one.paused_at,
                    one.until or "resumed",
                )
                for one in found
            ),
            empty="",
        )


def print_held_keys(held: HeldKeys) -> None:
    if held.total:
        output.print_line()
        output.print_table(("key held by dead letter", "task", "since", "later calls"), held.oldest, empty="")
    if others := held.total - len(held.oldest):
        output.print_line(f"And {others:,} more.")
