"""The record of what operators did."""

import getpass
import json
import os
import socket
from typing import Any

from celery_workhorse.store.connection import Connection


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
