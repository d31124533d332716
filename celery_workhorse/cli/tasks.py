"""``celery workhorse tasks``."""

from collections.abc import Sequence
from typing import Any

import click

from celery_workhorse.cli import bulk, holding, options, output
from celery_workhorse.cli.context import admin_of, operator_of
from celery_workhorse.cli.group_detail import print_group
from celery_workhorse.cli.task_detail import holders_of, print_detail, state_of
from celery_workhorse.contracts.tags import to_column
from celery_workhorse.operations import paging
from celery_workhorse.operations.errors import NotFound
from celery_workhorse.operations.operator import Operator
from celery_workhorse.operations.tasks import cancel as cancelling
from celery_workhorse.operations.tasks import canvas_groups, task_states
from celery_workhorse.operations.tasks import tasks as api
from celery_workhorse.operations.text import counted


@click.group()
def tasks() -> None:
    """List, show, cancel and pause tasks."""


for _command in (holding.pause, holding.resume, holding.run_now):
    tasks.add_command(_command)


@tasks.command("list")
@options.filters
@click.option("--state", type=click.Choice(task_states.STATES), help="Without it: all that have not ended.")
@options.pagination
@options.search_whole_table
@options.as_json
@click.pass_context
def list_(
    ctx: click.Context,
    /,
    after: str | None,
    before: str | None,
    limit: int,
    search_all: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    """List live tasks, oldest first, or finished ones, newest first.

    Finished tasks come from the history. While that is empty they come from the stored results, which record
    no queue and no version.
    """
    chosen = api.Filter(**filters)
    position = paging.Position(after, before, limit, not search_all and output.wants_quick_answer(as_json))
    page = api.page(admin_of(ctx), chosen, position)
    if as_json:
        output.print_json(page)
        return
    has_releases, has_tags = any(t.release for t in page.tasks), any(t.tags for t in page.tasks)
    rows = [
        {
            "id": t.id,
            "task": t.task,
            "version": output.as_text(t.version),
            "queue": t.queue,
            "state": state_of(t),
        }
        | _columns(t, chosen.state)
        | ({"release": t.release} if has_releases else {})
        | ({"tags": to_column(t.tags)} if has_tags else {})
        for t in page.tasks
    ]
    headings = list(rows[0]) if rows else []
    output.print_page(headings, [list(r.values()) for r in rows], position, paging.Place(*page[1:]), "task")


def _columns(task: api.Task, state: str | None) -> dict[str, object]:
    if state == task_states.ANY:
        return {"enqueued": task.enqueued_at, "finished": task.finished_at, "error": task.error_type}
    if state in task_states.OUTCOMES:
        return {"worker": task.worker, "finished": task.finished_at, "error": task.error_type}
    if state in ("claimed", "running"):
        return {"worker": task.worker, "started": task.started_at}
    if state == "blocked":
        return {"enqueued": task.enqueued_at, "waiting": task.waiting, "held by": holders_of(task)}
    return {"enqueued": task.enqueued_at, "due": task.due_at}


@tasks.command()
@click.argument("task_id", metavar="ID")
@options.search_all
@options.as_json
@click.pass_context
def show(ctx: click.Context, task_id: str, search_all: bool, as_json: bool) -> None:
    """Show one task's payload, attempts, outcome and canvas, without its sensitive keys.

    Given a group's id, it lists up to 10,000 members. A canvas is drawn with at most 150 steps: a chord as a
    group and the step after it, and a task that another has sent as that one's next step. A step that is not
    sent yet cannot be found by its id if the message that carries it is compressed.

    It runs no validator and no migration. It decodes JSON, msgpack and YAML, and never pickle, and reads no
    result backend other than workhorse://. If the task has sensitive keys, an error's text is withheld.
    """
    admin = admin_of(ctx)
    try:
        detail = Operator(admin).task(task_id, search_all=search_all)
    except NotFound:
        whole = search_all or not output.wants_quick_answer(as_json)
        if not (group := canvas_groups.find(admin, task_id, search_all=whole)):
            raise
        print_group(group, as_json)
    else:
        print_detail(detail, as_json)


@tasks.command()
@click.argument("ids", metavar="[ID...]", nargs=-1)
@options.filters
@click.option(
    "--state", type=click.Choice(cancelling.STATES), help="Only this state. Without it: all but running."
)
@click.option("--all", "everything", is_flag=True, help="Every task that has not begun.")
@click.option("--yes", is_flag=True, help="Do not ask before cancelling by filter.")
@options.dry_run
@options.as_json
@click.pass_context
def cancel(
    ctx: click.Context,
    /,
    ids: Sequence[str],
    everything: bool,
    yes: bool,
    dry_run: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    """Revoke tasks, whether or not a worker is up.

    With ids it cancels all or none. A task that has begun stops at its next checkpoint; without one it runs
    to its end, and what follows it is revoked. A waiting task is listed as cancelled until a worker takes it
    from its queue and ends it.
    """
    bulk.require_one_way("task", ids, everything, filters)
    verb = "Would cancel" if dry_run else "Cancelled"
    named = cancelling.find(admin_of(ctx), ids) if ids else []
    supervision = bulk.Supervision("Cancelling", "task", ids, question=None if yes else "cancel {}")
    total = operator_of(ctx, supervision).cancel(*ids, all=everything, dry_run=dry_run, **filters)
    lines = [f"{verb} {task.task}[{task.id}].{_claim_note(task)}" for task in named] or [
        f"{verb} {supervision.what if dry_run or not total else counted(total, 'task')}."
    ]
    if as_json:
        output.print_json({"cancelled": total, "dry_run": dry_run})
    else:
        for line in lines:
            output.print_line(line)


def _claim_note(task: api.Task) -> str:
    return (
        f" {task.worker} has claimed it: if it has begun, it runs to its next checkpoint or its end."
        if task.worker
        else ""
    )
