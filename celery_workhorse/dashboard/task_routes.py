"""The routes that list tasks and show one."""

from flask import g, render_template, request

from celery_workhorse.admin import tasks as task_api
from celery_workhorse.dashboard.blueprints import pages
from celery_workhorse.dashboard.forms import query_values


@pages.get("/tasks")
def tasks() -> str:
    if task_id := request.args.get("id"):
        return task(task_id)
    filters = query_values(*task_api.Filter._fields)
    page = task_api.page(g.admin, task_api.Filter(**filters), request.args.get("after"))
    return render_template("tasks.html", page=page, filters=filters, states=task_api.STATES)


@pages.get("/tasks/<path:task_id>")
def task(task_id: str) -> str:
    return render_template("task.html", detail=task_api.show(g.admin, task_id))
