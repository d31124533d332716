"""The routes behind the buttons. Names are sent in the query, because forms rewrite line breaks."""

import flask
from flask import g, request, url_for
from werkzeug import Response

from celery_workhorse.admin import contracts, dead_letters, paging
from celery_workhorse.admin import redrive as redriving
from celery_workhorse.admin.text import counted
from celery_workhorse.dashboard import notices
from celery_workhorse.dashboard.formatting import task_url
from celery_workhorse.dashboard.pages import DEAD_FILTERS, dead_filter, query_values

blueprint = flask.Blueprint("actions", __name__)


@blueprint.post("/dead/redrive")
def redrive() -> Response:
    """Redrive one dead letter by its id, or those that matched the filter when the page was shown."""
    task_id = request.args.get("id")
    if task_id is None:
        selected = dead_filter()._replace(through=paging.row_id(request.args["through"]))
        back = url_for("pages.dead", **query_values(*DEAD_FILTERS))
    else:
        selected, back = dead_letters.with_ids([task_id]), task_url(task_id)
    report = redriving.redrive(
        g.admin, dead_letters.choose(g.admin, selected), detached="detached" in request.form
    )
    sentences = (
        [f"Redrove {counted(report.redriven, 'dead letter')}."] if report.redriven or not report.left else []
    )
    if report.left:
        sentences.append(f"Left {report.left:,}. {report.reasons[0].id}: {report.reasons[0].reason}")
    return notices.redirect(back, " ".join(sentences))


@blueprint.post("/contracts/pin")
def pin() -> Response:
    task, version = request.args["task"], request.args["version"]
    contracts.pin(g.admin, task, version)
    return notices.redirect(url_for("pages.contracts", task=task), f"Pinned version {version}.")


@blueprint.post("/contracts/unpin")
def unpin() -> Response:
    task = request.args["task"]
    contracts.unpin(g.admin, task)
    return notices.redirect(url_for("pages.contracts", task=task), "Lifted the pin.")
