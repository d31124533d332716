"""Masks the password where Celery prints a ``workhorse://`` URL by its own rules."""

from typing import Any

from celery_workhorse.db.url import is_workhorse_url, mask


def mask_url(_original: Any, url: str, *_: Any, **__: Any) -> str:
    return mask(url)


def mask_broker_stats(original: Any, step: Any, consumer: Any) -> Any:
    stats = original(step, consumer)
    broker = stats["broker"]
    if isinstance(broker, dict) and is_workhorse_url(broker.get("hostname")):
        broker["hostname"] = mask(broker["hostname"])
    return stats
