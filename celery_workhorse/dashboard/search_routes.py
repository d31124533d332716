"""The search box, which takes a task's or a group's id, NAME=VALUE, or the value of any tag."""

from flask import g, redirect, request, url_for
from werkzeug import Response

from celery_workhorse.contracts import tags
from celery_workhorse.dashboard import list_filters, task_routes
from celery_workhorse.dashboard.blueprints import pages
from celery_workhorse.dashboard.formatting import task_url
from celery_workhorse.operations.paging import Position
from celery_workhorse.operations.tasks import task_detail, task_states
from celery_workhorse.operations.tasks import tasks as task_api


@pages.get("/search")
def search() -> Response | tuple[str, int]:
    typed = request.args.get("q", "")
    if not (text := typed.strip()):
        return redirect(url_for("pages.tasks"))
    readings = _as_tags(typed)
    for tag in readings:
        query = list_filters.with_tags({"state": task_states.ANY}, [tag])
        if task_api.page(
            g.admin, task_api.Filter(**list_filters.fields(query)), Position(limit=1, counts=False)
        ).tasks:
            return redirect(url_for("pages.tasks", **query))
    for task_id in dict.fromkeys([typed, text]):
        if task_detail.is_recorded(g.admin, task_id):
            return redirect(task_url(task_id))
    if named := [tag for tag in readings if list_filters.is_named(tag)]:
        return redirect(
            url_for("pages.tasks", **list_filters.with_tags({"state": task_states.ANY}, named[-1:]))
        )
    return task_routes.task(text)


def _as_tags(typed: str) -> list[str]:
    """What it may mean. Spaces are most often a paste's, and a value may have an equals sign of its own."""
    name, _, value = typed.partition("=")
    named = [
        f"{name.strip()}={one}"
        for one in (value, value.strip())
        if tags.is_name(name.strip()) and tags.text_of(one)
    ]
    bare = [f"={one}" if "=" in one else one for one in (typed, typed.strip()) if tags.text_of(one)]
    return list(dict.fromkeys([*named, *bare]))
