"""``celery workhorse dead``."""

from collections.abc import Sequence
from typing import Any

import click

from celery_workhorse.cli import bulk, options, output
from celery_workhorse.cli.context import admin_of
from celery_workhorse.cli.next_steps import worded
from celery_workhorse.cli.task_detail import print_detail
from celery_workhorse.operations import paging
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.dead_letters import dead_letters
from celery_workhorse.operations.dead_letters import redrive as redriving
from celery_workhorse.operations.dead_letters.dead_letters import Filter
from celery_workhorse.operations.selections import Selection
from celery_workhorse.operations.tasks import task_detail
from celery_workhorse.operations.text import counted, parse_since

_filter_options = options.combine(
    options.filters,
    click.option("--reason", type=click.Choice(dead_letters.REASONS), help="Only this reason."),
    options.text_filter("--since", "WHEN", "Only newer ones, as in 2h or 2026-03-01T14:00Z."),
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
        _print_groups(dead_letters.groups(admin_of(ctx), _filter(**given), limit), as_json)
        return
    position = paging.Position(after, before, limit, not search_all and output.wants_quick_answer(as_json))
    page = dead_letters.page(admin_of(ctx), _filter(**given), position)
    if as_json:
        output.print_json(page)
        return
    rows = [
        (d.id, d.task, output.as_text(d.version), d.queue, d.reason, d.error_type, d.died_at)
        for d in page.dead_letters
    ]
    headings = ("id", "task", "version", "queue", "reason", "error", "died")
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
    ctx: click.Context, /, dry_run: bool, detached: bool, resume_chord: bool, as_json: bool, **given: Any
) -> None:
    """Send dead letters again as they were. Exits 1 if any is left."""
    if detached and resume_chord:
        raise click.UsageError("Give either --detached or --resume-chord, and not both.")
    admin = admin_of(ctx)
    selection, what = _choose(admin, **given)
    with bulk.running("Checking" if dry_run else "Redriving", selection.total, what) as advance:
        report = redriving.redrive(
            admin, selection, detached=detached, resume_chord=resume_chord, dry_run=dry_run, progress=advance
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
def discard(ctx: click.Context, /, dry_run: bool, yes: bool, as_json: bool, **given: Any) -> None:
    """Delete dead letters permanently."""
    admin = admin_of(ctx)
    selection, what = _choose(admin, **given)
    total = selection.total
    if total and not dry_run:
        if what and not yes:
            bulk.confirm(f"delete {what} for good")
        with bulk.running("Discarding", total, what) as advance:
            total = dead_letters.discard(admin, selection, advance)
    if as_json:
        output.print_json({"discarded": total, "dry_run": dry_run})
    elif dry_run:
        output.print_line(f"Would discard {what or counted(total, 'dead letter')}.")
    else:
        output.print_line(f"Discarded {counted(total, 'dead letter')}.")


def _filter(since: str | None, **given: Any) -> Filter:
    return Filter(since=None if since is None else parse_since(since), **given)


def _choose(
    admin: Admin, /, ids: Sequence[str], everything: bool, **given: Any
) -> tuple[Selection, str | None]:
    """Also describes the letters, unless they were given by id."""
    chosen = _filter(**given)
    bulk.require_one_way("dead letter", ids, everything, chosen._asdict())
    selection = dead_letters.choose(admin, dead_letters.with_ids(ids) if ids else chosen)
    return selection, None if ids else bulk.described(selection.total, "dead letter", chosen._asdict())
