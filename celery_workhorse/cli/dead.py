"""``celery workhorse dead``."""

import sys
from collections.abc import Sequence
from typing import Any

import click

from celery_workhorse.admin import dead_letters, tasks
from celery_workhorse.admin import redrive as redriving
from celery_workhorse.admin.dead_letters import Filter
from celery_workhorse.admin.text import counted, parse_since
from celery_workhorse.cli import options, output
from celery_workhorse.cli.context import admin_of
from celery_workhorse.cli.tasks import print_detail

_filter_options = options.combine(
    options.filters,
    click.option("--reason", type=click.Choice(dead_letters.REASONS), help="Only this reason."),
    click.option("--since", metavar="WHEN", help="Only newer ones, as in 2h or 2026-03-01T14:00Z."),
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
@options.pagination
@options.as_json
@click.pass_context
def list_(ctx: click.Context, /, limit: int, after: str | None, as_json: bool, **given: Any) -> None:
    """List dead letters, newest first."""
    page = dead_letters.page(admin_of(ctx), _filter(**given), after, limit)
    if as_json:
        output.print_json(page)
        return
    output.print_table(
        ("id", "task", "version", "queue", "reason", "error", "died"),
        (
            (d.id, d.task, output.as_text(d.version), d.queue, d.reason, d.error_type, d.died_at)
            for d in page.dead_letters
        ),
        empty="No dead letter matches.",
    )
    output.print_next_page(page.next)


@dead.command()
@click.argument("task_id", metavar="ID")
@options.as_json
@click.pass_context
def show(ctx: click.Context, task_id: str, as_json: bool) -> None:
    """Show one dead letter's payload and error, without its sensitive keys."""
    print_detail(tasks.show_dead(admin_of(ctx), task_id), as_json)


@dead.command()
@_selection_options
@click.option("--detached", is_flag=True, help="Also run members of chords that have already failed.")
@options.as_json
@click.pass_context
def redrive(ctx: click.Context, /, dry_run: bool, detached: bool, as_json: bool, **given: Any) -> None:
    """Send dead letters again as they were. Exits 1 if any is left."""
    dead_filter, admin = _selection_filter(**given), admin_of(ctx)
    selection = dead_letters.choose(admin, dead_filter)
    with output.progress("Checking" if dry_run else "Redriving", selection.total) as advance:
        report = redriving.redrive(admin, selection, detached=detached, dry_run=dry_run, progress=advance)
    if as_json:
        output.print_json({**report._asdict(), "dry_run": dry_run})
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
    dead_filter, admin = _selection_filter(**given), admin_of(ctx)
    selection = dead_letters.choose(admin, dead_filter)
    total = selection.total
    if total and not dry_run:
        if not (yes or dead_filter.task_ids):
            if not sys.stdin.isatty():
                raise click.UsageError(
                    f"This would delete {counted(total, 'dead letter')} for good. Add --yes."
                )
            click.confirm(f"Delete {counted(total, 'dead letter')} for good?", abort=True, err=True)
        with output.progress("Discarding", total) as advance:
            total = dead_letters.discard(admin, selection, advance)
    if as_json:
        output.print_json({"discarded": total, "dry_run": dry_run})
    else:
        output.print_line(f"{'Would discard' if dry_run else 'Discarded'} {counted(total, 'dead letter')}.")


def _filter(since: str | None, **given: Any) -> Filter:
    return Filter(since=None if since is None else parse_since(since), **given)


def _selection_filter(ids: Sequence[str], everything: bool, **given: Any) -> Filter:
    dead_filter = _filter(**given)
    if bool(ids) + everything + (dead_filter != Filter()) != 1:
        raise click.UsageError("Say which dead letters in one way: by their ids, by filters, or with --all.")
    return dead_letters.with_ids(ids) if ids else dead_filter
