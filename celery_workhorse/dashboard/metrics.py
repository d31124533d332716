"""``/metrics``. Read from the database, so every process gives the same figures."""

from collections.abc import Iterator, Sequence

import flask
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from celery_workhorse.dashboard import celery_metrics, queue_counts, schedule_metrics, shared_regressions
from celery_workhorse.db import housekeeping_failures, snapshots
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.holding import held_keys, pauses
from celery_workhorse.operations.queues import queues
from celery_workhorse.operations.stats import counters_sql

# What generate_latest writes. The library's own constant names a later format in later releases.
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_BY_QUEUE = {
    "runnable": ("workhorse_runnable", "Tasks that would run now if workers were unlimited."),
    "dead": ("workhorse_dead_letters", "Dead letters that are kept."),
    "wait_seconds": ("workhorse_queue_wait_seconds", "The longest wait of a message that is due."),
    "consumers": ("workhorse_queue_consumers", "Live consumers of the queue."),
    "paused": ("workhorse_queue_paused", "1 while the queue is paused."),
}

_STUCK = {
    "messages": ("workhorse_stuck_messages", "Messages that need what no live worker of their queue has."),
    "wait_seconds": ("workhorse_stuck_wait_seconds", "How long the first of those messages has waited."),
}


class _BrokerCollector(Collector):
    def __init__(self, admin: Admin) -> None:
        self._admin = admin

    def collect(self) -> Iterator[Metric]:
        database = self._admin.database
        counts, workers = queue_counts.shared().read(self._admin), queues.workers(self._admin)
        yield from _of_queues(counts)
        yield GaugeMetricFamily("workhorse_workers", "Live workers.", len(workers))
        yield from _of_snapshots(snapshots.holders(database))
        yield from _of_held_work(self._admin)
        yield _of_housekeeping(self._admin)
        yield from schedule_metrics.of_beat(database)
        yield _of_regressions(self._admin)
        yield from celery_metrics.of_tasks(counters_sql.counters(database))
        yield from celery_metrics.of_hosts(counters_sql.hosts(database))
        yield from celery_metrics.of_queues(counts.queues, workers)


def _of_queues(counts: queue_counts.Counts) -> Iterator[Metric]:
    messages = GaugeMetricFamily("workhorse_messages", "Live messages.", labels=["queue", "state"])
    for queue in counts.queues:
        for state in ("ready", "scheduled", "blocked", "claimed"):
            messages.add_metric([queue.queue, state], getattr(queue, state))
    yield messages
    for field, (name, meaning) in _BY_QUEUE.items():
        gauge = GaugeMetricFamily(name, meaning, labels=["queue"])
        for queue in counts.queues:
            gauge.add_metric([queue.queue], getattr(queue, field))
        yield gauge
    for field, (name, meaning) in _STUCK.items():
        gauge = GaugeMetricFamily(name, meaning, labels=["queue", "blocked_on"])
        for one in counts.blocked:
            if one.stuck:
                gauge.add_metric([one.queue, one.blocked_on], getattr(one, field))
        yield gauge


def _of_held_work(admin: Admin) -> Iterator[Metric]:
    paused = GaugeMetricFamily(
        "workhorse_tasks_paused_since_timestamp_seconds",
        "When each pause of tasks began. Its tags are given by their names alone.",
        labels=["id", "task", "tags", "paused_by"],
    )
    for one in pauses.in_force(admin):
        labels = [str(one.id), one.task or "", ",".join(one.tags), one.paused_by]
        paused.add_metric(labels, one.paused_at.timestamp())
    yield paused
    held = GaugeMetricFamily("workhorse_held_keys", "Ordered keys that a dead letter holds.", labels=["task"])
    for task, count in sorted(held_keys.by_task(admin).items()):
        held.add_metric([task], count)
    yield held


def _of_snapshots(holders: Sequence[snapshots.Holder]) -> Iterator[Metric]:
    yield GaugeMetricFamily(
        "workhorse_oldest_snapshot_transactions",
        "Transactions since the oldest snapshot that holds vacuum back.",
        max((one.transactions for one in holders), default=0),
    )
    yield GaugeMetricFamily(
        "workhorse_oldest_snapshot_seconds",
        "The age of the oldest transaction that holds vacuum back.",
        max([0, *(one.seconds or 0 for one in holders)]),
    )


def _of_housekeeping(admin: Admin) -> Metric:
    # Not "job", which is Prometheus's own label.
    gauge = GaugeMetricFamily(
        "workhorse_housekeeping_failing",
        "1 for each job whose last try has failed.",
        labels=["name", "error"],
    )
    failures = (
        one for database in {admin.database, admin.results} for one in housekeeping_failures.current(database)
    )
    for labels in sorted({(one.job, one.error) for one in failures}):
        gauge.add_metric(labels, 1)
    return gauge


def _of_regressions(admin: Admin) -> Metric:
    gauge = GaugeMetricFamily(
        "workhorse_regression",
        "1 for each task that fails or runs clearly worse under the newest release.",
        labels=["task", "queue", "release", "previous_release", "figure"],
    )
    for one in shared_regressions.read(admin):
        # Not the percentile, since a change of label would restart an alert's wait.
        figure = "failure_rate" if one.is_of_failures else "run_time"
        gauge.add_metric([one.task, one.queue, one.release, one.previous_release, figure], 1)
    return gauge


def scrape(admin: Admin) -> flask.Response:
    registry = CollectorRegistry()
    registry.register(_BrokerCollector(admin))
    return flask.Response(generate_latest(registry), content_type=_CONTENT_TYPE)
