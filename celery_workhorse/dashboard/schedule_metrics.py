"""The gauges of beat."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from celery_workhorse.db.database import Database
from celery_workhorse.operations.schedules import sql


def of_beat(database: Database) -> Iterator[Metric]:
    live = {one.app: len(one.live) for one in sql.beats_by_app(database)}
    late = {(one.app, one.cause): one.total for one in sql.overdue(database, 0)}
    # Not "app", which many installations of Prometheus give every target.
    beats = GaugeMetricFamily("workhorse_beats", "Live beats.", labels=["app_name"])
    overdue = GaugeMetricFamily(
        "workhorse_schedules_overdue",
        "Schedules whose tick is a minute overdue.",
        labels=["app_name", "cause"],
    )
    for app in sorted({*live, *(app for app, _ in late)}):
        beats.add_metric([app], live.get(app, 0))
        for cause in sql.CAUSES:
            overdue.add_metric([app, cause], late.get((app, cause), 0))
    yield beats
    yield overdue
