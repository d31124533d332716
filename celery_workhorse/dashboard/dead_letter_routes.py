"""The routes that list dead letters and act on them."""

from flask import g, render_template, request, url_for
from werkzeug import Response

from celery_workhorse.admin import dead_letters, paging
from celery_workhorse.admin import redrive as redriving
from celery_workhorse.admin.text import counted, parse_since
from celery_workhorse.dashboard import notices
from celery_workhorse.dashboard.blueprints import actions, pages
from celery_workhorse.dashboard.formatting import task_url
from celery_workhorse.dashboard.forms import query_values

DEAD_FILTERS = ("task", "queue", "version", "reason", "since")


def dead_filter() -> dead_letters.Filter:
    given = query_values(*DEAD_FILTERS)
    since = parse_since(given["since"].strip()) if "since" in given else None
    return dead_letters.Filter(
        given.get("task"), given.get("queue"), given.get("version"), given.get("reason"), since
    )


@pages.get("/dead")
def dead() -> str:
    selected = dead_filter()
    return render_template(
        "dead.html",
        page=dead_letters.page(g.admin, selected, request.args.get("after")),
        selection=dead_letters.choose(g.admin, selected),
        filters=query_values(*DEAD_FILTERS),
        reasons=dead_letters.REASONS,
    )


@actions.post("/dead/redrive")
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
