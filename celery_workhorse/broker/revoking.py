"""Celery broadcasts a revoke to the workers that are up. This also writes it down, for those that are not."""

import json
from collections.abc import Mapping
from typing import Any

from kombu.utils.functional import maybe_list

from celery_workhorse.db import revocations
from celery_workhorse.db.database import Database
from celery_workhorse.message import TaskMessage, UndecodableError


def record(database: Database, exchange: str, message: Mapping[str, Any]) -> bool:
    """Returns True if the message is a revoke for all workers, and its sender waits for no reply."""
    if not exchange.endswith(".pidbox") or exchange.startswith("reply."):
        return False
    # This process has just encoded it, so its content type is trusted.
    command = TaskMessage.encoded(message, message["body"], {message["content_type"]}).body
    # A revoke for chosen workers leaves the task to the others.
    if not isinstance(command, dict) or command.get("destination") or command.get("pattern"):
        return False
    if command.get("method") in ("revoke", "terminate"):
        task_ids = maybe_list(command["arguments"].get("task_id")) or []
    elif command.get("method") == "revoke_by_stamped_headers":
        task_ids = _stamped(database, command["arguments"]["headers"])
    else:
        return False
    if task_ids:
        revocations.revoke(database, [str(task_id) for task_id in task_ids], wake=database.options.notify)
    return not command.get("reply_to")


def _stamped(database: Database, wanted: Mapping[str, Any] | list[str]) -> list[str]:
    if isinstance(wanted, list):
        # As `celery control` gives them.
        wanted = {name: value for name, _, value in (pair.partition("=") for pair in wanted)}
    found = []
    for task_id, text in revocations.envelopes_containing(database, [json.dumps(name) for name in wanted]):
        try:
            stamps = TaskMessage.stored(text).headers.get("stamps") or {}
        except UndecodableError:
            continue
        if any(
            value in (maybe_list(stamps.get(name)) or ())
            for name, values in wanted.items()
            for value in maybe_list(values) or ()
        ):
            found.append(task_id)
    return found
