"""``celery workhorse tasks``."""

from typing import Any

import click

from celery_workhorse.admin import tasks as api
from celery_workhorse.admin import text
from celery_workhorse.cli import options, output
from celery_workhorse.cli.context import admin_of


@click.group()
def tasks() -> None:
    """List, show and cancel tasks."""


@tasks.command("list")
@options.filters
@click.option("--state", type=click.Choice(api.STATES), help="Without it: all that have not ended.")
@options.pagination
@options.as_json
@click.pass_context
def list_(ctx: click.Context, /, limit: int, after: str | None, as_json: bool, **filters: Any) -> None:
    """List live tasks, oldest first, or finished ones, newest first."""
    page = api.page(admin_of(ctx), api.Filter(**filters), after, limit)
    if as_json:
        output.print_json(page)
        return
    if page.tasks and page.tasks[0].finished_at:
        rows = [(task.id, task.task, task.state, task.finished_at) for task in page.tasks]
        output.print_table(("id", "task", "state", "finished"), rows, empty="")
    else:
        output.print_table(
            ("id", "task", "version", "queue", "state", "enqueued", "due"),
            (
                (t.id, t.task, output.as_text(t.version), t.queue, _state(t), t.enqueued_at, t.due_at)
                for t in page.tasks
            ),
            empty="No task matches.",
        )
    output.print_next_page(page.next)


@tasks.command()
@click.argument("task_id", metavar="ID")
@options.as_json
@click.pass_context
def show(ctx: click.Context, task_id: str, as_json: bool) -> None:
    """Show one task's payload, attempts and outcome, without its sensitive keys."""
    print_detail(api.show(admin_of(ctx), task_id), as_json)


@tasks.command()
@click.argument("task_ids", metavar="ID...", nargs=-1, required=True)
@click.pass_context
def cancel(ctx: click.Context, task_ids: tuple[str, ...]) -> None:
    """Revoke queued tasks, whether or not a worker is up."""
    for task in api.cancel(admin_of(ctx), task_ids):
        note = f" {task.worker} has claimed it: if it has begun, it runs to its end." if task.worker else ""
        output.print_line(f"Cancelled {task.task}[{task.id}].{note}")


def _state(task: api.Task) -> str:
    return f"{task.state}, cancelled" if task.cancelled else task.state


def print_detail(detail: api.TaskDetail, as_json: bool) -> None:
    if as_json:
        output.print_json(detail)
        return
    task, call, dead_letter, result, attempts = detail
    output.print_fields(
        [
            ("id", task.id),
            ("task", task.task),
            ("version", output.as_text(task.version)),
            ("state", _state(task)),
            ("reason", dead_letter.reason if dead_letter else None),
            ("blocked on", task.blocked_on),
            ("queue", task.queue),
            ("worker", task.worker),
            ("enqueued", task.enqueued_at),
            ("due", task.due_at),
            ("started", task.started_at),
            ("finished", task.finished_at),
            ("deferrals", task.deferrals or None),
            *(call.headers.items() if call else ()),
        ]
    )
    if attempts:
        output.print_line()
        output.print_table(
            ("attempt", "worker", "started", "finished", "outcome", "error"),
            ((a.attempt, a.worker, a.started_at, a.finished_at, a.outcome, a.error_type) for a in attempts),
            empty="",
        )
    if call:
        _print_value("Payload", call.payload, call.hidden_keys, call.unreadable)
        if call.args:
            output.print_block("Positional arguments", text.as_json(call.args, ascii_only=False))
        if call.followers:
            output.print_line()
            rows = ((step.kind, step.task, output.as_text(step.version), step.id) for step in call.followers)
            output.print_table(("then", "task", "version", "id"), rows, empty="")
    if failure := dead_letter if dead_letter and dead_letter.error else result:
        for title, lines in (("Error", failure.error), ("Traceback", failure.traceback)):
            if lines:
                output.print_block(title, lines)
    if result and not result.error:
        _print_value(f"Result ({result.state})", result.value, result.hidden_keys, result.unreadable)


def _print_value(title: str, value: object, hidden_keys: list[str], unreadable: str | None) -> None:
    hidden = f", hiding: {', '.join(hidden_keys)}" if hidden_keys else ""
    output.print_block(
        title + hidden, f"Not shown. {unreadable}" if unreadable else text.as_json(value, ascii_only=False)
    )
