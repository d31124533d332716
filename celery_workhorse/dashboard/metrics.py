"""``/metrics``. Read from the database at each scrape, so every process gives the same figures."""

from collections.abc import Iterator

import flask
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from celery_workhorse.admin import queues
from celery_workhorse.admin.context import Admin

# What generate_latest writes. The library's own constant names a later format in later releases.
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_BY_QUEUE = {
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

    def collect(self) -> Iterator[GaugeMetricFamily]:
        found = queues.listing(self._admin)
        messages = GaugeMetricFamily("workhorse_messages", "Live messages.", labels=["queue", "state"])
        for queue in found:
            for state in ("ready", "scheduled", "blocked", "claimed"):
                messages.add_metric([queue.queue, state], getattr(queue, state))
        yield messages
        for field, (name, meaning) in _BY_QUEUE.items():
            gauge = GaugeMetricFamily(name, meaning, labels=["queue"])
            for queue in found:
                gauge.add_metric([queue.queue], getattr(queue, field))
            yield gauge
        stuck = [one for one in queues.blocked(self._admin) if one.stuck]
        for field, (name, meaning) in _STUCK.items():
            gauge = GaugeMetricFamily(name, meaning, labels=["queue", "blocked_on"])
            for one in stuck:
                gauge.add_metric([one.queue, one.blocked_on], getattr(one, field))
            yield gauge
        yield GaugeMetricFamily("workhorse_workers", "Live workers.", len(queues.workers(self._admin)))


def scrape(admin: Admin) -> flask.Response:
    registry = CollectorRegistry()
    registry.register(_BrokerCollector(admin))
    return flask.Response(generate_latest(registry), content_type=_CONTENT_TYPE)
