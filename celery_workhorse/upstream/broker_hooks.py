"""The places where Celery keeps a list of brokers, or prints a URL by its own rules."""

import functools
from typing import Any

import celery.app.utils
from celery.worker.consumer import Connection, Gossip, Mingle

from celery_workhorse.store.url import is_workhorse_url, mask


@functools.cache
def install(driver: str) -> None:
    # Both skip themselves on a broker that is not on their list.
    Mingle.compatible_transports.add(driver)
    Gossip.compatible_transports.add(driver)
    _mask_backend_url()
    _mask_broker_stats()


def _mask_backend_url() -> None:
    """``report`` and ``inspect conf`` show ``?password=``, and fail on several hosts."""
    for name in ("sanitize_url", "maybe_sanitize_url"):
        if hasattr(celery.app.utils, name):
            setattr(celery.app.utils, name, _masking(getattr(celery.app.utils, name)))


def _masking(sanitize: Any) -> Any:
    @functools.wraps(sanitize)
    def sanitize_url(url: Any, *args: Any, **kwargs: Any) -> Any:
        return mask(url) if is_workhorse_url(url) else sanitize(url, *args, **kwargs)

    return sanitize_url


def _mask_broker_stats() -> None:
    """``inspect stats`` shows the connection's host name, which for this transport is the whole URL."""
    original = Connection.info

    @functools.wraps(original)
    def info(self: Any, consumer: Any) -> Any:
        stats = original(self, consumer)
        broker = stats["broker"]
        if isinstance(broker, dict) and is_workhorse_url(broker.get("hostname")):
            broker["hostname"] = mask(broker["hostname"])
        return stats

    Connection.info = info
