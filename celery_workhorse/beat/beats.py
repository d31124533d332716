"""The rows by which beats show that they run. Only reports depend on them, and no tick's safety does."""

import socket
import uuid
from collections.abc import Sequence
from datetime import datetime, timedelta

from celery_workhorse.db.database import Database

_RENEW = timedelta(seconds=10)

# Below a minute, so that a beat which has died is known to be gone when its first tick is overdue.
SILENCE = "interval '45 s'"
IS_LIVE = f"b.seen_at > clock_timestamp() - {SILENCE}"

_REGISTER = """
INSERT INTO workhorse.beat (id, seen_at, app, hostname, entries) VALUES ($1, $2, $3, $4, $5)
ON CONFLICT (id) DO UPDATE SET seen_at = excluded.seen_at, entries = excluded.entries
"""

_RENEW_ROW = "UPDATE workhorse.beat SET seen_at = $2 WHERE id = $1 RETURNING true"

_PRUNE = """
DELETE FROM workhorse.beat WHERE id IN (
    SELECT id FROM workhorse.beat WHERE app = $1 AND seen_at < $2::timestamptz - interval '1 hour'
    FOR UPDATE SKIP LOCKED)
"""


class BeatRow:
    def __init__(self, database: Database, app: str) -> None:
        self._database, self._app, self._id = database, app, str(uuid.uuid4())
        self._entries: Sequence[str] | None = None
        self._seen_at: datetime | None = None

    def renew(self, entries: Sequence[str], now: datetime) -> None:
        database, is_same = self._database, entries == self._entries
        if is_same and self._seen_at and abs(now - self._seen_at) < _RENEW:
            return
        if not (is_same and database.run(_RENEW_ROW, self._id, now)):
            database.run(
                _REGISTER, self._id, now, self._app, ascii(socket.gethostname())[1:-1], list(entries)
            )
            database.run(_PRUNE, self._app, now)
        self._entries, self._seen_at = entries, now
