"""The routes that show queues, workers, the audit and metrics, and that pause and resume a queue."""

from flask import g, render_template, request, url_for
from werkzeug import Response

from celery_workhorse.dashboard import forms, notices, queue_counts
from celery_workhorse.dashboard import metrics as prometheus
from celery_workhorse.dashboard.blueprints import actions, pages
from celery_workhorse.db import snapshots
from celery_workhorse.operations import text
from celery_workhorse.operations.audit import audit_log
from celery_workhorse.operations.queues import queues
from celery_workhorse.operations.stats import stats

_CHART_HOURS = 24

# A bulk action records a thousand ids in each entry.
_DETAIL_CHARACTERS = 2000


@pages.get("/")
def overview() -> str:
    return render_template(
        "overview.html",
        counts=queue_counts.shared().read(g.admin),
        workers=queues.workers(g.admin),
        lost=queues.lost_workers(g.admin),
        failures=stats.failures_by_hour(g.admin, _CHART_HOURS),
        recent_actions=queues.recent_actions(g.admin),
        blockers=snapshots.blockers(g.admin.database),
    )


@pages.get("/workers")
def workers() -> str:
    return render_template("workers.html", workers=queues.workers(g.admin), lost=queues.lost_workers(g.admin))


@pages.get("/audit")
def audit() -> str:
    return render_template("audit.html", page=audit_log.page(g.admin, forms.position()))


@pages.app_template_filter()
def brief_json(value: object) -> str:
    whole = text.as_json(value, indent=None, ascii_only=False)
    rest = len(whole) - _DETAIL_CHARACTERS
    return (
        whole if rest <= 0 else f"{whole[:-rest]}\n… and {rest:,} more characters; `audit --json` prints all."
    )


@pages.get("/metrics")
def metrics() -> Response:
    return prometheus.scrape(g.admin)


@actions.post("/queues/pause")
def pause() -> Response:
    queue = request.args["queue"]
    queues.set_paused(g.admin, queue, True)
    notice = f"Paused {queue}. It still takes messages, and those already claimed still run."
    return notices.redirect(url_for("pages.overview"), notice)


@actions.post("/queues/resume")
def resume() -> Response:
    queue = request.args["queue"]
    queues.set_paused(g.admin, queue, False)
    return notices.redirect(url_for("pages.overview"), f"Resumed {queue}.")
