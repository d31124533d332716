"""``celery workhorse schedules``."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click

from celery_workhorse.cli import bulk, options, output
from celery_workhorse.cli.context import admin_of
from celery_workhorse.cli.task_detail import print_value
from celery_workhorse.operations import paging
from celery_workhorse.operations.errors import SkippedMessage
from celery_workhorse.operations.schedules import importing, other_schedulers
from celery_workhorse.operations.schedules import schedules as api
from celery_workhorse.operations.text import as_json as json_text
from celery_workhorse.operations.text import counted

_one_schedule = options.combine(
    click.argument("name"),
    click.option("--app-name", "app", metavar="NAME", help="Which app's, if several have that name."),
)


@click.group()
def schedules() -> None:
    """List, pause and import beat's schedules: those in the code, and the stored ones."""


@schedules.command("list")
@options.text_filter("--search", "TEXT", "Only those with this in their name.")
@options.text_filter("--task", "NAME", "Only those that send this task.")
@options.tag("Only those with this tag. Give it again for more.")
@click.option("--state", type=click.Choice(api.STATES), help="Only this state.")
@options.pagination
@options.as_json
@click.pass_context
def list_(
    ctx: click.Context, /, after: str | None, before: str | None, limit: int, as_json: bool, **filters: Any
) -> None:
    """List the schedules of all apps by name, with their last and next ticks."""
    position = paging.Position(after, before, limit)
    page = api.page(admin_of(ctx), api.Filter(**filters), position)
    if as_json:
        output.print_json(page)
        return
    headings = ("name", "app", "source", "task", "schedule", "state", "last tick", "outcome", "next tick")
    rows = [
        (s.name, s.app, s.source, s.task, _times(s), s.state, s.last_tick, s.last_outcome, s.next_tick)
        for s in page.schedules
    ]
    output.print_page(headings, rows, position, paging.Place(*page[1:]), "schedule")
    for schedule in page.schedules:
        if schedule.error:
            output.print_line(f"{schedule.name}: {schedule.error}")


def _times(schedule: api.Schedule) -> str | None:
    return f"{schedule.schedule} ({schedule.timezone})" if schedule.timezone else schedule.schedule


@schedules.command()
@_one_schedule
@options.as_json
@click.pass_context
def show(ctx: click.Context, name: str, app: str | None, as_json: bool) -> None:
    """Show one schedule and its calls, without their sensitive keys."""
    detail = api.show(admin_of(ctx), name, app)
    if as_json:
        output.print_json(detail)
        return
    schedule = detail.schedule
    output.print_fields(
        [
            *((field, getattr(schedule, field)) for field in ("name", "app", "source", "task")),
            ("schedule", _times(schedule)),
            ("state", schedule.state),
            ("last tick", schedule.last_tick),
            ("outcome", schedule.last_outcome),
            ("last task", schedule.last_task_id),
            ("next tick", schedule.next_tick),
            ("error", schedule.error),
            ("tags", schedule.tags),
        ]
    )
    for task, version, given, call in detail.steps:
        title = task if version is None else f"{task}, version {version}"
        title += "".join(f", {option} {json_text(value, indent=None)}" for option, value in given.items())
        value = {"args": call.args, "kwargs": call.payload} if call.args else call.payload
        print_value(title, value, call.hidden_keys, call.unreadable)
    if detail.not_shown:
        output.print_line()
        output.print_line(detail.not_shown)


@schedules.command()
@_one_schedule
@click.pass_context
def pause(ctx: click.Context, name: str, app: str | None) -> None:
    """Send no ticks of a schedule until it is resumed."""
    has_changed = api.pause(admin_of(ctx), name, app)
    output.print_line(f"Paused {name!r}." if has_changed else f"{name!r} was paused already.")


@schedules.command()
@_one_schedule
@click.pass_context
def resume(ctx: click.Context, name: str, app: str | None) -> None:
    """Go on with a schedule's next tick. Those of the pause are not sent."""
    has_changed = api.resume(admin_of(ctx), name, app)
    output.print_line(f"Resumed {name!r}." if has_changed else f"{name!r} was not paused.")


@schedules.command("run-now")
@_one_schedule
@click.pass_context
def run_now(ctx: click.Context, name: str, app: str | None) -> None:
    """Have a beat send a schedule once, even a paused one. Its ticks stay where they are."""
    output.print_line(api.run_in_words(name, api.run_now(admin_of(ctx), name, app)))


@schedules.command()
@_one_schedule
@click.option("--yes", is_flag=True, help="Do not ask.")
@click.pass_context
def delete(ctx: click.Context, name: str, app: str | None, yes: bool) -> None:
    """Delete a stored schedule. The tasks that it has sent are left alone."""
    admin = admin_of(ctx)
    if not yes and sys.stdin.isatty():
        bulk.confirm(f"delete the schedule {api.show(admin, name, app).schedule.name!r}")
    api.delete(admin, name, app)
    output.print_line(f"Deleted {name!r}.")


@schedules.group("import")
def import_() -> None:
    """Take over from another scheduler. Stop its beat first. Exits 1 if any entry is left.

    A repeat replaces what was imported, but not what the app has set since.
    """


_import_options = options.combine(options.dry_run, options.as_json, click.pass_context)


@import_.command()
@_import_options
def django(ctx: click.Context, dry_run: bool, as_json: bool) -> None:
    """Store django-celery-beat's entries, with their time zones and last runs."""
    _take_over(ctx, other_schedulers.of_django, dry_run, as_json)


@import_.command()
@_import_options
def redbeat(ctx: click.Context, dry_run: bool, as_json: bool) -> None:
    """Store the entries that redbeat has at redbeat_redis_url, with their last runs."""
    _take_over(ctx, other_schedulers.of_redbeat, dry_run, as_json)


@import_.command()
@click.argument("path", default="celerybeat-schedule")
@_import_options
def file(ctx: click.Context, path: str, dry_run: bool, as_json: bool) -> None:
    """Take the last runs from the file of Celery's default scheduler."""
    _take_over(ctx, lambda _: other_schedulers.of_file(path), dry_run, as_json)


def _take_over(
    ctx: click.Context, read: Callable[[Any], Iterable[other_schedulers.Entry]], dry_run: bool, as_json: bool
) -> None:
    admin = admin_of(ctx)
    report = importing.take_over(admin, str(ctx.command.name), read(admin.app), dry_run=dry_run)
    if as_json:
        output.print_json({**report._asdict(), "dry_run": dry_run})
    else:
        output.print_line(
            f"{'Would store' if dry_run else 'Stored'} {counted(len(report.stored), 'schedule')}, and "
            f"{'take' if dry_run else 'took'} the last runs of {len(report.in_code):,} in the code."
        )
        _print_names("Paused, because they were disabled", report.paused)
        _print_names("Not replaced, because the app has set them", report.kept)
        output.print_skipped(len(report.left), [SkippedMessage(*one) for one in report.left], dry_run)
    ctx.exit(output.PROBLEM if report.left else 0)


def _print_names(title: str, names: Sequence[str]) -> None:
    if names:
        output.print_line(f"{title}: {', '.join(map(repr, names))}.")
