"""What Celery and Kombu load for a ``workhorse://`` URL."""

import sys

# Importing these two applies the patches, so that the URL alone is enough. A producer needs those for
# contracts even if it has no task.
import celery_workhorse.patches.broker
import celery_workhorse.task  # noqa: F401
from celery_workhorse.broker import channel, destinations
from celery_workhorse.broker.transport import Transport
from celery_workhorse.results import backend
from celery_workhorse.worker import dead_letters, lifecycle, purging
from celery_workhorse.worker.reports import EndingReports

__all__ = ["Backend", "Transport"]


class Backend(EndingReports, backend.Backend):
    """The result backend at ``workhorse://``."""


# Formats 1 and 2 have this name for the module, in a pickled AsyncResult.
sys.modules["celery_workhorse.backend.backend"] = sys.modules[__name__]

destinations.unroutable_handlers.append(dead_letters.end_unroutable)
channel.purge_handlers.append(purging.end_waiting_tasks)
lifecycle.notice_spawned_child()
