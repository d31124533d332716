"""The routes that list beat's schedules, show one, and act on it."""

from flask import g, render_template, request, url_for
from werkzeug import Response

from celery_workhorse.dashboard import forms, notices
from celery_workhorse.dashboard.blueprints import actions, pages
from celery_workhorse.operations.errors import BadRequest
from celery_workhorse.operations.schedules import schedules as api
from celery_workhorse.operations.schedules import sql

_FILTERS = ("search", "task", "state")


def _chosen() -> tuple[str, str | None]:
    """In the query, because a name may hold slashes and dots."""
    return request.args.get("name", ""), request.args.get("app")


@pages.get("/schedules")
def schedules() -> tuple[str, int]:
    if "name" in request.args:
        is_asking = request.args.get("confirm") == "delete"
        template = "delete_schedule.html" if is_asking else "schedule.html"
        return render_template(template, detail=api.show(g.admin, *_chosen())), 200
    filters, page, problem = forms.query_values(*_FILTERS), None, None
    try:
        page = api.page(g.admin, api.Filter(**filters), forms.position())
    except BadRequest as error:
        if error.field is None:
            raise
        problem = error
    html = render_template(
        "schedules.html",
        page=page,
        problem=problem,
        filters=filters,
        states=api.STATES,
        beats=sql.beats_by_app(g.admin.database),
    )
    return html, 400 if problem else 200


def _back_to_it(notice: str) -> Response:
    name, app = _chosen()
    return notices.redirect(url_for("pages.schedules", name=name, app=app), notice)


@actions.post("/schedules/pause")
def pause_schedule() -> Response:
    api.pause(g.admin, *_chosen())
    return _back_to_it("Paused. No tick is sent until you resume it.")


@actions.post("/schedules/resume")
def resume_schedule() -> Response:
    api.resume(g.admin, *_chosen())
    return _back_to_it("Resumed. It goes on with its next tick.")


@actions.post("/schedules/run-now")
def run_schedule() -> Response:
    return _back_to_it(api.run_in_words(_chosen()[0], api.run_now(g.admin, *_chosen())))


@actions.post("/schedules/delete")
def delete_schedule() -> Response:
    api.delete(g.admin, *_chosen())
    return notices.redirect(url_for("pages.schedules"), f"Deleted {_chosen()[0]!r}.")
