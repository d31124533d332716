"""Under gevent and eventlet, remote control runs in a greenlet that is not restarted after an error."""

import functools
import logging
import time
from typing import Any

from celery import bootsteps
from celery.worker.pidbox import gPidbox

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


def keep_listening(consumer: Any) -> None:
    for step in consumer.steps:
        if isinstance(getattr(step, "box", None), gPidbox):
            step.box.loop = functools.partial(_listen, step.box.loop)


def _listen(loop: Any, consumer: Any) -> None:
    # When the consumer restarts with a new connection, it starts a new greenlet, and this one must end.
    connection = consumer.connection
    while consumer.connection is connection and consumer.blueprint.state == bootsteps.RUN:
        try:
            loop(consumer)
        except consumer.connection_errors as error:
            logger.warning("Remote control lost its connection and will reconnect: %s", error)
            time.sleep(_RETRY_SECONDS)
        else:
            return
