"""Sending one tick of an entry, whether that is in the code or stored."""

import copy
import itertools
import logging
from typing import Any

from celery_workhorse.beat import canvases
from celery_workhorse.beat.beat_entries import MOST_TASK_IDS, storable
from celery_workhorse.beat.overrides import overriding

# Celery's own, so that its users' log settings and alerts apply.
logger = logging.getLogger("celery.beat")


def send(scheduler: Any, entry: Any, stored_name: str) -> list[str]:
    """Goes through Celery's ``apply_entry``, which monitors such as Sentry's wrap. Returns the tasks' ids.

    Those report the entry's name, which may hold arguments. The method swallows the error of the send,
    and logs a tick that may yet roll back.
    """
    shown, apply_async, errors, results = copy.copy(entry), scheduler.apply_async, [], []
    shown.options = {**entry.options, "headers": dict(entry.options.get("headers") or {})}
    if not (str(entry.name).isprintable() and storable(str(entry.name)) == stored_name):
        shown.name = stored_name

    def send_and_note(sent: Any, *args: Any, **kwargs: Any) -> Any:
        sent.name = entry.name
        try:
            results.append(apply_async(sent, *args, **kwargs))
        except Exception as error:
            errors.append(error)
            return None
        return results[-1]

    def is_not_premature(record: logging.LogRecord) -> bool:
        return record.funcName != "apply_entry" or record.levelno > logging.INFO

    logger.addFilter(is_not_premature)
    try:
        with overriding(scheduler, "apply_async", send_and_note):
            scheduler.apply_entry(shown)
    finally:
        logger.removeFilter(is_not_premature)
    if errors:
        raise errors[0]
    ids = (storable(one) for result in results for one in canvases.task_ids(result))
    return list(itertools.islice(ids, MOST_TASK_IDS))
