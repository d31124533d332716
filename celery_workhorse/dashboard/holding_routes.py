"""The routes that pause and resume tasks."""

from flask import g, render_template, request, url_for
from werkzeug import Response

from celery_workhorse.dashboard import list_filters, notices
from celery_workhorse.dashboard.blueprints import actions, pages
from celery_workhorse.operations.errors import BadRequest, NotFound
from celery_workhorse.operations.filters import parse_tags
from celery_workhorse.operations.operator import Operator


def _page(typed: dict[str, str], problem: BadRequest | None = None) -> str:
    """The tags in the address are those of the list that has linked here."""
    query = list_filters.read()
    return render_template(
        "pauses.html",
        pauses=Operator(g.admin).pauses(),
        typed={"task": query.get("task", ""), **typed},
        tags=list_filters.tags_of(query),
        problem=problem,
    )


@pages.get("/pauses")
def pauses() -> str:
    return _page({})


@actions.post("/tasks/pause")
def pause_tasks() -> Response | tuple[str, int]:
    typed = {name: request.form.get(name, "").strip() for name in ("task", "tag", "for")}
    try:
        tags = parse_tags([*list_filters.tags_of(list_filters.read()), *filter(None, [typed["tag"]])])
        pause = Operator(g.admin).pause(task=typed["task"] or None, tags=tags, duration=typed["for"] or None)
    except (BadRequest, NotFound) as error:
        return _page(typed, BadRequest(str(error), field=getattr(error, "field", "task"))), 400
    notice = f"Paused {pause.task or 'the tagged calls'}. Those that are running will finish."
    return notices.redirect(url_for("pages.pauses"), notice)


@actions.post("/tasks/resume")
def resume_tasks() -> Response:
    task, tags = request.args.get("task"), parse_tags(list_filters.tags_of(list_filters.read()))
    was_paused = Operator(g.admin).resume(task=task, tags=tags)
    notice = f"Resumed {task or 'the tagged calls'}." if was_paused else "That pause had ended already."
    return notices.redirect(url_for("pages.pauses"), notice)
