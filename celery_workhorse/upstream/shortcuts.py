"""Two slow steps of every publish, replaced by quicker ones with the same outcome."""

import functools
from typing import Any

from celery.app import amqp
from kombu import Producer

from celery_workhorse.upstream.reprs import quick_repr
from celery_workhorse.upstream.wrapping import wrap


@functools.cache
def install(driver: str) -> None:
    amqp.saferepr = quick_repr
    wrap(Producer, "maybe_declare", functools.partial(_declare_once, driver))


def _declare_once(driver: str, original: Any, producer: Any, entity: Any, *args: Any, **kwargs: Any) -> Any:
    """For each publish, Kombu copies the queue twice before it sees that it has been declared."""
    connection = producer.connection
    if (
        entity
        and connection is not None
        and hash(entity) in connection.declared_entities
        and connection.transport.driver_type == driver
        and entity.can_cache_declaration
    ):
        return False
    return original(producer, entity, *args, **kwargs)
