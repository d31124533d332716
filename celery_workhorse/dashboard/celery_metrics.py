"""The metrics that celery-exporter has, with its names, labels and types."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from decimal import Decimal

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from celery_workhorse.db.totals import BOUNDS
from celery_workhorse.operations.queues.sql import Queue, Worker
from celery_workhorse.operations.stats.counters_sql import Counter, Host

_LABELS = ("name", "hostname", "queue_name")

_FAILED = ("failed", "worker_lost", "undecodable")

_BY_OUTCOME = {
    "succeeded": (("succeeded",), "Attempts that succeeded."),
    "retried": (("retried",), "Attempts that ended in a retry."),
    "rejected": (("rejected",), "Attempts that the task rejected."),
    "revoked": (("revoked", "expired"), "Tasks that were revoked or had expired."),
}

# What celery-exporter calls an error whose type it cannot tell.
_UNKNOWN_ERROR = "UnknownException"

_BUCKETS = [*map(floatToGoString, BOUNDS), "+Inf"]

Series = dict[tuple[str, ...], list[Counter]]


def of_tasks(counters: Sequence[Counter]) -> Iterator[Metric]:
    """Every series is there from the task's first attempt on, so that a rate sees the step from zero."""
    series: Series = collections.defaultdict(list)
    for one in counters:
        series[one.task, one.hostname, one.queue].append(one)
    series = dict(sorted(series.items()))

    received = CounterMetricFamily("celery_task_received", "Attempts, counted as they end.", labels=_LABELS)
    started = CounterMetricFamily(
        "celery_task_started", "Attempts that ran, counted as they end.", labels=_LABELS
    )
    failed = CounterMetricFamily(
        "celery_task_failed", "Attempts that failed.", labels=(*_LABELS, "exception")
    )
    runtime = HistogramMetricFamily("celery_task_runtime", "Seconds that a success took.", labels=_LABELS)
    wait = HistogramMetricFamily(
        "celery_task_queue_wait_time", "Seconds from being due to starting.", labels=_LABELS
    )
    for labels, rows in series.items():
        received.add_metric(labels, sum(row.attempts for row in rows))
        started.add_metric(labels, sum(sum(row.wait_histogram) for row in rows))
        errors = collections.Counter({"": 0})
        for row in rows:
            if row.outcome in _FAILED:
                errors[row.error_type or _UNKNOWN_ERROR] += row.attempts
        for error, count in sorted(errors.items()):
            failed.add_metric((*labels, error), count)
        successes = [(row.run_histogram, row.run_seconds) for row in rows if row.outcome == "succeeded"]
        runtime.add_metric(labels, *_histogram(successes))
        wait.add_metric(labels, *_histogram([(row.wait_histogram, row.wait_seconds) for row in rows]))
    yield from (received, started, failed, runtime, wait)
    for name, (outcomes, meaning) in _BY_OUTCOME.items():
        counter = CounterMetricFamily(f"celery_task_{name}", meaning, labels=_LABELS)
        for labels, rows in series.items():
            counter.add_metric(labels, sum(row.attempts for row in rows if row.outcome in outcomes))
        yield counter


def _histogram(parts: Sequence[tuple[list[int], Decimal]]) -> tuple[list[tuple[str, int]], float]:
    counts = map(sum, itertools.zip_longest([0] * len(_BUCKETS), *(part for part, _ in parts), fillvalue=0))
    buckets = list(zip(_BUCKETS, itertools.accumulate(counts), strict=True))
    return buckets, float(sum(seconds for _, seconds in parts))


def of_hosts(hosts: Sequence[Host]) -> Iterator[Metric]:
    up = GaugeMetricFamily("celery_worker_up", "1 while the host has a live worker.", labels=["hostname"])
    active = GaugeMetricFamily("celery_worker_tasks_active", "Tasks that are running.", labels=["hostname"])
    for host in hosts:
        up.add_metric([host.hostname], host.is_up)
        active.add_metric([host.hostname], host.running)
    yield from (up, active)


def of_queues(queues: Sequence[Queue], workers: Sequence[Worker]) -> Iterator[Metric]:
    serving = collections.Counter(queue for worker in workers for queue in worker.queues)
    for name, meaning, values in (
        (
            "celery_queue_length",
            "Messages that are ready or blocked.",
            [one.ready + one.blocked for one in queues],
        ),
        ("celery_active_consumer_count", "Live consumers.", [queue.consumers for queue in queues]),
        ("celery_active_worker_count", "Live workers.", [serving[queue.queue] for queue in queues]),
    ):
        gauge = GaugeMetricFamily(name, meaning, labels=["queue_name"])
        for queue, value in zip(queues, values, strict=True):
            gauge.add_metric([queue.queue], value)
        yield gauge
