"""The record of what operators did."""

import getpass
import json
import os
import socket
from typing import Any

from celery_workhorse.db.connection import Connection
from celery_workhorse.db.database import Database

KEPT_DAYS = 365

_BATCH = 1000

# Ids rise with time, so only the first few rows are read. The commit waits for no disk and no standby.
_PRUNE = f"""
DELETE FROM workhorse.audit
WHERE id = ANY (ARRAY(SELECT id FROM workhorse.audit ORDER BY id LIMIT {_BATCH}))
  AND at < now() - interval '{KEPT_DAYS} days'
RETURNING set_config('synchronous_commit', 'off', true)
"""


def local_actor() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container may run under an id that has no name.
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"


def record(connection: Connection, actor: str, action: str, subject: str, **detail: Any) -> None:
    """Call it in the action's own transaction."""
    connection.run(
        "INSERT INTO workhorse.audit (actor, action, subject, detail) VALUES ($1, $2, $3, $4)",
        actor,
        action,
        subject,
        json.dumps(detail),
    )


def prune(database: Database) -> bool:
    """Delete one batch. Returns True if more rows are due."""
    return len(database.run(_PRUNE)) == _BATCH
