"""The routes that show queues, workers, the audit and metrics, and that pause and resume a queue."""

from flask import g, render_template, request, url_for
from werkzeug import Response

from celery_workhorse.dashboard import forms, notices, queue_counts, shared_regressions
from celery_workhorse.dashboard import metrics as prometheus
from celery_workhorse.dashboard.blueprints import actions, pages
from celery_workhorse.db import snapshots
from celery_workhorse.operations.audit import audit_log
from celery_workhorse.operations.holding import held_keys, pauses
from celery_workhorse.operations.queues import queues
from celery_workhorse.operations.stats import stats

_CHART_HOURS = 24
_RECENT_ACTIONS = 5


@pages.get("/")
def overview() -> str:
    return render_template(
        "overview.html",
        counts=queue_counts.shared().read(g.admin),
        workers=queues.workers(g.admin),
        lost=queues.lost_workers(g.admin),
        pauses=pauses.in_force(g.admin),
        held=held_keys.held_keys(g.admin),
        failures=stats.failures_by_hour(g.admin, _CHART_HOURS),
        recent_actions=audit_log.latest(g.admin, _RECENT_ACTIONS),
        regressions=shared_regressions.read(g.admin),
        blockers=snapshots.blockers(g.admin.database),
    )


@pages.get("/workers")
def workers() -> str:
    return render_template("workers.html", workers=queues.workers(g.admin), lost=queues.lost_workers(g.admin))


@pages.get("/audit")
def audit() -> str:
    if "entry" in request.args:
        entry = audit_log.entry(g.admin, forms.number("entry", request.args["entry"]))
        return render_template("audit_entry.html", entry=entry)
    return render_template("audit.html", page=audit_log.page(g.admin, forms.position()))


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
