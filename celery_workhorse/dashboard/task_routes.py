"""The routes that list tasks, show one, and cancel them."""

from collections.abc import Callable, Sequence

from flask import g, render_template, request
from werkzeug import Response

from celery_workhorse.dashboard import bulk, forms, list_filters
from celery_workhorse.dashboard.blueprints import actions, pages
from celery_workhorse.operations import selections
from celery_workhorse.operations.audit import audit_log
from celery_workhorse.operations.errors import BadRequest, NotFound
from celery_workhorse.operations.operator import Operator
from celery_workhorse.operations.paging import DEFAULT_LIMIT
from celery_workhorse.operations.scans import Rows
from celery_workhorse.operations.tasks import cancel as cancelling
from celery_workhorse.operations.tasks import canvas_groups, task_detail, task_states
from celery_workhorse.operations.tasks import run_now as making_due
from celery_workhorse.operations.tasks import sql as stored
from celery_workhorse.operations.tasks import tasks as task_api

# The state of a list of all that have not ended.
_LIVE = "live"

_CANCEL = bulk.Action("cancel", "Cancelling", "Cancelled", "task", "tasks")
_RUN = bulk.Action("run", "Rescheduling", "Made due", "scheduled task", "tasks")


def _query() -> list_filters.Query:
    return list_filters.read("state")


def _to_act_on() -> task_api.Filter:
    """Running tasks only if they are ticked, or their state is named."""
    if (ticked := forms.selected_rows()) is not None:
        return task_api.Filter(message_ids=ticked)
    fields = list_filters.fields(_query())
    if fields.get("state") in (_LIVE, task_states.ANY):
        del fields["state"]
    return task_api.Filter(**fields)


@pages.get("/tasks")
def tasks() -> tuple[str, int]:
    if (task_id := request.args.get("id", "")).strip():
        return task(task_id)
    filters, page, problem, same_id = _query(), None, None, None
    tags = list_filters.tags_of(filters)
    # Whoever asks for a task by its name or a tag wants to know what has become of it.
    state = filters.get("state", task_states.ANY if tags or {"task", "release"} & filters.keys() else _LIVE)
    try:
        if request.args.get("confirm") == _CANCEL.verb:
            return _confirmation(_CANCEL, cancelling.rows_of, filters), 200
        if request.args.get("confirm") == _RUN.verb:
            return _confirmation(_RUN, making_due.rows_of, filters), 200
        chosen = task_api.Filter(
            **list_filters.fields(filters) | {"state": None if state == _LIVE else state}
        )
        page = task_api.page(g.admin, chosen, forms.position())
        if chosen.tag_value and task_detail.is_recorded(g.admin, chosen.tag_value):
            same_id = chosen.tag_value
    except BadRequest as error:
        if error.field is None:
            raise
        problem = error
    html = render_template(
        "tasks.html",
        page=page,
        problem=problem,
        filters=filters,
        state=state,
        states=(_LIVE, task_states.ANY, *(one for one in task_states.STATES if one != task_states.ANY)),
        has_ended=state in task_states.OUTCOMES,
        same_id=same_id,
        erasable=_erasable(tags, page.tasks) if page else [],
        pausable_tags=list(filter(list_filters.is_named, tags)),
    )
    return html, 400 if problem else 200


def _erasable(tags: Sequence[str], listed: Sequence[task_api.Task]) -> list[str]:
    """An erasure goes by a name and a value, so a bare value gets each name that the list has it under."""
    values = {tag.removeprefix("=") for tag in tags if not list_filters.is_named(tag)}
    found = {f"{name}={value}" for task in listed for name, value in task.tags.items() if value in values}
    return sorted({*filter(list_filters.is_named, tags), *found})


def _confirmation(
    action: bulk.Action, rows_of: Callable[[task_api.Filter], Rows], filters: list_filters.Query
) -> str:
    chosen = _to_act_on()
    selection = selections.select(g.admin, rows_of(chosen), quick=True)
    first = selections.first_ids(g.admin, selection, bulk.NAMED_ROWS)
    named = task_api.live(g.admin, stored.live_by_message(g.admin.database, first))
    filters = list_filters.with_fixed_times(filters, chosen)
    return bulk.confirmation(action, selection, filters, forms.selected_rows(), named=named)


@pages.get("/tasks/<path:task_id>")
def task(task_id: str) -> tuple[str, int]:
    search_all = request.args.get("search") == "all"
    try:
        detail = task_detail.show(g.admin, task_id, search_all=search_all, near=request.args.get("near"))
    except NotFound as error:
        if group := canvas_groups.find(g.admin, task_id, search_all=search_all):
            place = {"start": forms.number("place", request.args.get("after", "0")), "size": DEFAULT_LIMIT}
            return render_template("group.html", group=group, is_still=search_all, **place), 200
        actions = audit_log.of_task(g.admin, task_id.strip())
        page = render_template(
            "no_task.html", task_id=task_id, error=error, actions=actions, is_still=search_all
        )
        return page, 404
    actions = audit_log.of_task(g.admin, str(detail.task.id))
    return render_template("task.html", detail=detail, actions=actions, is_still=search_all), 200


@actions.post("/tasks/cancel")
def cancel() -> Response | str:
    chosen = _to_act_on()
    selection = bulk.confirmed(cancelling.rows_of(chosen))
    if not selection.after:
        cancelling.require_no_more(g.admin, selection)

    def work(operator: Operator) -> bulk.Done:
        if chosen.names_running_tasks:
            return bulk.Done(operator.cancel(state=task_states.ANY))
        return bulk.Done(operator.cancel(all=True))

    return bulk.advance(_CANCEL, selection, _query(), work)


@actions.post("/tasks/run-now")
def run() -> Response | str:
    selection = bulk.confirmed(making_due.rows_of(_to_act_on()))
    return bulk.advance(_RUN, selection, _query(), lambda operator: bulk.Done(operator.run_now(all=True)))
