"""Stored revokes, which also reach workers that start later."""

from collections.abc import Sequence

from celery_workhorse.db.connection import Runner
from celery_workhorse.db.database import Database

# A revoked task is delivered at once, not at its ETA, so that a worker ends its result and its chord.
# The update reads the insert's rows so that it comes second: the trigger for limits looks for them.
_REVOKE = """
WITH recorded AS (
    INSERT INTO workhorse.revocation (task_id, revoked_at)
    -- It must cover the messages that are there, also if the server's clock has stepped back since.
    SELECT id, greatest(now(), (SELECT max(enqueued_at) FROM workhorse.message WHERE task_id = given.id))
    FROM (SELECT DISTINCT unnest($1::text[])) given (id) ORDER BY 1
    ON CONFLICT (task_id) DO UPDATE SET revoked_at = excluded.revoked_at RETURNING task_id
)
UPDATE workhorse.message SET due_at = NULL
WHERE task_id = ANY (ARRAY(SELECT task_id FROM recorded))
  AND due_at IS NOT NULL AND workhorse.awaits_ending(blocked_on) IS NOT TRUE
RETURNING CASE WHEN $2 THEN pg_notify(workhorse.channel(queue), 'ready') END
"""

_SCAN_DEADLINE_SECONDS = 600


def revoke(runner: Runner, task_ids: Sequence[str], *, wake: bool = False) -> None:
    runner.run(_REVOKE, list(task_ids), wake)


def is_revoked(runner: Runner, message_id: int) -> bool | None:
    """False if the message's task id was revoked before it was sent, and None if that is not recorded."""
    rows = runner.run(
        "SELECT r.revoked_at >= m.enqueued_at "
        "FROM workhorse.message m JOIN workhorse.revocation r USING (task_id) WHERE m.id = $1",
        message_id,
    )
    return bool(rows[0][0]) if rows else None


def envelopes_containing(database: Database, fragments: Sequence[str]) -> list[tuple[str, str]]:
    """The (task id, envelope) of each live task whose envelope has any of the fragments. A full scan."""
    with database.transaction() as connection, connection.allowing(_SCAN_DEADLINE_SECONDS):
        rows = connection.run(
            "SELECT task_id, envelope FROM workhorse.message WHERE task_id IS NOT NULL "
            "AND EXISTS (SELECT FROM unnest($1::text[]) fragment WHERE strpos(envelope, fragment) > 0)",
            list(fragments),
        )
    return [(task_id, envelope) for task_id, envelope in rows]
