"""The pages. None of them changes anything."""

from typing import Any

import flask
from flask import g, render_template, request

from celery_workhorse.admin import contracts as contract_api
from celery_workhorse.admin import dead_letters, queues, version_usage
from celery_workhorse.admin import tasks as task_api
from celery_workhorse.admin.text import parse_since
from celery_workhorse.dashboard import metrics as prometheus

blueprint = flask.Blueprint("pages", __name__)

_CHART_HOURS = 24

DEAD_FILTERS = ("task", "queue", "version", "reason", "since")


def query_values(*names: str) -> dict[str, Any]:
    """The named query parameters, without the empty ones that a form also sends."""
    return {name: value for name in names if (value := request.args.get(name))}


def dead_filter() -> dead_letters.Filter:
    given = query_values(*DEAD_FILTERS)
    since = parse_since(given["since"].strip()) if "since" in given else None
    return dead_letters.Filter(
        given.get("task"), given.get("queue"), given.get("version"), given.get("reason"), since
    )


@blueprint.get("/")
def overview() -> str:
    failures = queues.failures_by_hour(g.admin, _CHART_HOURS)
    return render_template("overview.html", status=queues.status(g.admin), failures=failures)


@blueprint.get("/tasks")
def tasks() -> str:
    if task_id := request.args.get("id"):
        return task(task_id)
    filters = query_values(*task_api.Filter._fields)
    page = task_api.page(g.admin, task_api.Filter(**filters), request.args.get("after"))
    return render_template("tasks.html", page=page, filters=filters, states=task_api.STATES)


@blueprint.get("/tasks/<path:task_id>")
def task(task_id: str) -> str:
    return render_template("task.html", detail=task_api.show(g.admin, task_id))


@blueprint.get("/dead")
def dead() -> str:
    selected = dead_filter()
    return render_template(
        "dead.html",
        page=dead_letters.page(g.admin, selected, request.args.get("after")),
        selection=dead_letters.choose(g.admin, selected),
        filters=query_values(*DEAD_FILTERS),
        reasons=dead_letters.REASONS,
    )


@blueprint.get("/workers")
def workers() -> str:
    return render_template("workers.html", workers=queues.workers(g.admin))


@blueprint.get("/contracts")
def contracts() -> str:
    name = request.args.get("task")
    if not name:
        return render_template("contracts.html", contracts=version_usage.listing(g.admin))
    (contract,) = version_usage.listing(g.admin, name)
    names = [str(use.version) for use in contract.versions]
    older, newer = request.args.get("from", names[-2:][0]), request.args.get("to", names[-1])
    lines = contract_api.diff(g.admin, name, older, newer)
    return render_template("contract.html", contract=contract, older=older, newer=newer, lines=lines)


@blueprint.get("/metrics")
def metrics() -> flask.Response:
    return prometheus.scrape(g.admin)
