"""The routes that show queues, workers and metrics."""

import flask
from flask import g, render_template

from celery_workhorse.admin import queues
from celery_workhorse.dashboard import metrics as prometheus
from celery_workhorse.dashboard.blueprints import pages

_CHART_HOURS = 24


@pages.get("/")
def overview() -> str:
    failures = queues.failures_by_hour(g.admin, _CHART_HOURS)
    return render_template("overview.html", status=queues.status(g.admin), failures=failures)


@pages.get("/workers")
def workers() -> str:
    return render_template("workers.html", workers=queues.workers(g.admin))


@pages.get("/metrics")
def metrics() -> flask.Response:
    return prometheus.scrape(g.admin)
