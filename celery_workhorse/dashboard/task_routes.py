"""The routes that list tasks, show one, and cancel them."""

from flask import g, render_template, request
from werkzeug import Response

from celery_workhorse.dashboard import bulk, forms
from celery_workhorse.dashboard.blueprints import actions, pages
from celery_workhorse.operations import selections
from celery_workhorse.operations.audit import audit_log
from celery_workhorse.operations.errors import BadRequest, NotFound
from celery_workhorse.operations.paging import DEFAULT_LIMIT
from celery_workhorse.operations.tasks import cancel as cancelling
from celery_workhorse.operations.tasks import canvas_groups, task_detail, task_states
from celery_workhorse.operations.tasks import sql as stored
from celery_workhorse.operations.tasks import tasks as task_api

_FILTERS = ("task", "queue", "version", "state")

_CANCEL = bulk.Action("cancel", "Cancelling", "Cancelled", "task", "tasks")


def _filter() -> task_api.Filter:
    if (ticked := forms.selected_rows()) is not None:
        return task_api.Filter(message_ids=ticked)
    return task_api.Filter(**forms.query_values(*_FILTERS))


@pages.get("/tasks")
def tasks() -> tuple[str, int]:
    if (task_id := request.args.get("id", "")).strip():
        return task(task_id)
    filters, page, problem = forms.query_values(*_FILTERS), None, None
    try:
        if request.args.get("confirm") == _CANCEL.verb:
            selection = selections.select(g.admin, cancelling.rows_of(_filter()), quick=True)
            first = selections.first_ids(g.admin, selection, bulk.NAMED_ROWS)
            named = task_api.live(g.admin, stored.live_by_message(g.admin.database, first))
            return bulk.confirmation(_CANCEL, selection, filters, forms.selected_rows(), named=named), 200
        page = task_api.page(g.admin, _filter(), forms.position())
    except BadRequest as error:
        if error.field is None:
            raise
        problem = error
    html = render_template(
        "tasks.html",
        page=page,
        problem=problem,
        filters=filters,
        states=task_states.STATES,
        has_ended=filters.get("state") in task_states.OUTCOMES,
        can_cancel=filters.get("state") in (None, *cancelling.STATES),
    )
    return html, 400 if problem else 200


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
    selection = bulk.confirmed(cancelling.rows_of(_filter()))
    if not selection.after:
        cancelling.require_no_more(g.admin, selection)
    filters = forms.query_values(*_FILTERS)
    return bulk.advance(
        _CANCEL, selection, filters, lambda part: bulk.Done(cancelling.cancel(g.admin, _filter(), part))
    )
