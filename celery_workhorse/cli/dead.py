"""``celery workhorse dead``."""

from collections.abc import Sequence
from typing import Any

import click

from celery_workhorse.cli import bulk, options, output
from celery_workhorse.cli.context import admin_of, operator_of
from celery_workhorse.cli.next_steps import worded
from celery_workhorse.cli.task_detail import print_detail
from celery_workhorse.contracts.tags import to_column
from celery_workhorse.operations import paging
from celery_workhorse.operations.dead_letters import dead_letters
from celery_workhorse.operations.dead_letters.dead_letters import Filter
from celery_workhorse.operations.holding import held_keys
from celery_workhorse.operations.tasks import task_detail
from celery_workhorse.operations.text import counted

_filter_options = options.combine(
    options.filters,
    click.option("--reason", type=click.Choice(dead_letters.REASONS), help="Only this reason."),
    options.text_filter("--error", "TYPE", "Only this type of error, as in TimeoutError."),
    options.text_filter("--text", "TEXT", "Only errors whose redacted text has this, in any case."),
)

_selection_options = options.combine(
    click.argument("ids", metavar="[ID...]", nargs=-1),
    _filter_options,
    click.option("--all", "everything", is_flag=True, help="Every dead letter."),
    options.dry_run,
)


@click.group()
def dead() -> None:
    """List, show, redrive and discard dead letters."""


@dead.command("list")
@_filter_options
@click.option("--group", is_flag=True, help="Count them by task and error type, the largest group first.")
@options.pagination
@options.search_whole_table
@options.as_json
@click.pass_context
def list_(
    ctx: click.Context,
    /,
    group: bool,
    after: str | None,
    before: str | None,
    limit: int,
    search_all: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """List dead letters, newest first."""
    if group:
        if after or before:
            raise click.UsageError("Groups have no pages. Raise --limit to see more of them.")
        _print_groups(dead_letters.groups(admin_of(ctx), Filter(**given), limit), as_json)
        return
    position = paging.Position(after, before, limit, not search_all and output.wants_quick_answer(as_json))
    page = dead_letters.page(admin_of(ctx), Filter(**given), position)
    if as_json:
        output.print_json(page)
        return
    rows: list[tuple[object, ...]] = [
        (d.id, d.task, output.as_text(d.version), d.queue, d.reason, d.error_type, d.died_at)
        for d in page.dead_letters
    ]
    headings = ["id", "task", "version", "queue", "reason", "error", "died"]
    if any(d.release for d in page.dead_letters):
        headings += ["release"]
        rows = [(*row, d.release) for row, d in zip(rows, page.dead_letters, strict=True)]
    if any(d.tags for d in page.dead_letters):
        headings += ["tags"]
        rows = [(*row, to_column(d.tags)) for row, d in zip(rows, page.dead_letters, strict=True)]
    output.print_page(headings, rows, position, paging.Place(*page[1:]), "dead letter")


def _print_groups(found: dead_letters.Groups, as_json: bool) -> None:
    if as_json:
        output.print_json(found)
        return
    headings = ("task", "error", "dead letters", "first died", "last died")
    output.print_table(headings, found.groups, empty="No dead letter matches.")
    if found.total > len(found.groups):
        output.print_line(
            f"{len(found.groups):,} of {found.total:,} groups. Raise --limit for more.", stderr=True
        )


@dead.command()
@click.argument("task_id", metavar="ID")
@options.search_all
@options.as_json
@click.pass_context
def show(ctx: click.Context, task_id: str, search_all: bool, as_json: bool) -> None:
    """Show one dead letter's payload and error, without its sensitive keys."""
    print_detail(task_detail.show_dead(admin_of(ctx), task_id, search_all=search_all), as_json)


@dead.command()
@_selection_options
@click.option("--detached", is_flag=True, help="Run members of failed chords without their chords.")
@click.option(
    "--resume-chord", is_flag=True, help="Run all the failed members of their chords, and then the bodies."
)
@options.as_json
@click.pass_context
def redrive(
    ctx: click.Context,
    /,
    ids: Sequence[str],
    everything: bool,
    dry_run: bool,
    detached: bool,
    resume_chord: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Send dead letters again as they were. Exits 1 if any is left.

    Each keeps its id, payload, version, queue and priority, and is sent even if it was revoked. Its result
    goes back to PENDING, but on another result backend stays FAILURE until it has run. An open chord waits
    for it, and an unroutable one is routed again.

    It leaves a task that is past its `expires`, one that still has no queue, and a member of a chord that has
    failed or is on another result backend. Resuming a chord also runs the failed members that you did not
    name. Errbacks that were called stay called.
    """
    if detached and resume_chord:
        raise click.UsageError("Give either --detached or --resume-chord, and not both.")
    bulk.require_one_way("dead letter", ids, everything, given)
    supervision = bulk.Supervision(bulk.CHECKING if dry_run else "Redriving", "dead letter", ids)
    report = operator_of(ctx, supervision).redrive(
        *ids, all=everything, detached=detached, resume_chord=resume_chord, dry_run=dry_run, **given
    )
    if as_json:
        reasons = [one._replace(reason=worded(one.reason, one.next_steps)) for one in report.reasons]
        output.print_json({**report._asdict(), "reasons": reasons, "dry_run": dry_run})
    else:
        output.print_line(
            f"{'Would redrive' if dry_run else 'Redrove'} {counted(report.redriven, 'dead letter')}."
        )
        output.print_skipped(report.left, report.reasons, dry_run)
    ctx.exit(output.PROBLEM if report.left else 0)


@dead.command()
@_selection_options
@click.option("--yes", is_flag=True, help="Do not ask before discarding by filter.")
@options.as_json
@click.pass_context
def discard(
    ctx: click.Context,
    /,
    ids: Sequence[str],
    everything: bool,
    dry_run: bool,
    yes: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Delete dead letters permanently."""
    bulk.require_one_way("dead letter", ids, everything, given)
    supervision = bulk.Supervision(
        "Discarding",
        "dead letter",
        ids,
        question=None if yes else "delete {} for good",
        warning=lambda selection: held_keys.effect_of_discard(admin_of(ctx), selection),
    )
    total = operator_of(ctx, supervision).discard(*ids, all=everything, dry_run=dry_run, **given)
    if as_json:
        output.print_json({"discarded": total, "dry_run": dry_run})
    elif dry_run:
        output.print_line(f"Would discard {supervision.what}.")
    else:
        output.print_line(f"Discarded {counted(total, 'dead letter')}.")
