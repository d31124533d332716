"""The statements that empty a queue."""

from celery_workhorse.db import claims, revocations
from celery_workhorse.db.claims import Claimed
from celery_workhorse.db.connection import Statement
from celery_workhorse.db.database import Database

# A row that awaits its ending is no waiting task: it has run, or its failure has yet to be told.
_WAITING = """
(queue = $1 AND consumer IS NULL AND due_at IS NULL OR queue = $1 AND due_at IS NOT NULL)
AND workhorse.awaits_ending(blocked_on) IS NOT TRUE
"""

_DELETE_OTHERS = f"""
WITH purged AS (DELETE FROM workhorse.message WHERE {_WAITING} AND task_id IS NULL RETURNING 1)
SELECT count(*) FROM purged
"""

# Any other message has not been started, or its worker is gone and can write nothing more.
IS_RUNNING = """(
    started_at IS NOT NULL AND workhorse.awaits_ending(blocked_on) IS NOT TRUE
    AND EXISTS (SELECT FROM workhorse.consumer c WHERE c.id = consumer AND expires_at > now()))"""

_CLAIM_SOME = f"""
SELECT * FROM workhorse.claim($2, $1, (
    SELECT workhorse.within_bytes(array_agg(id), array_agg(size), {claims.CLAIM_BYTES}) FROM (
        SELECT id, octet_length(body) AS size FROM workhorse.message
        WHERE id = ANY ($3) AND {{}} ORDER BY id FOR UPDATE {{}}) locked), false)
"""
_CLAIM = _CLAIM_SOME.format("consumer IS NULL AND workhorse.awaits_ending(blocked_on) IS NOT TRUE", "")
_TAKE = _CLAIM_SOME.format(f"NOT {IS_RUNNING}", "SKIP LOCKED")

# Reading a queue of millions of messages is silent for longer than the usual deadline.
_DEADLINE_SECONDS = 600


def delete_other_messages(database: Database, queue: str) -> int:
    """Those that are no tasks, such as events. Nothing waits for their ending."""
    with database.transaction() as connection, connection.allowing(_DEADLINE_SECONDS):
        return int(connection.run(_DELETE_OTHERS, queue)[0][0])


def waiting_tasks(database: Database, queue: str) -> list[int]:
    """The ids of their messages, in order."""
    statement = f"SELECT array_agg(id ORDER BY id + 0) FROM workhorse.message WHERE {_WAITING}"
    with database.transaction() as connection, connection.allowing(_DEADLINE_SECONDS):
        return list(connection.run(statement, queue)[0][0] or ())


def claim(database: Database, holder: str, queue: str, ids: list[int]) -> list[Claimed]:
    """The first of these that still wait, up to the size of one claim."""
    return claims.claim(database, Statement(_CLAIM, (queue, holder, ids)))


def take(database: Database, holder: str, ids: list[int]) -> list[Claimed]:
    """As ``claim``, but also from a worker that has only prefetched them, and then cannot start them."""
    return claims.claim(database, Statement(_TAKE, ("", holder, ids)))


def revoke(database: Database, ids: list[int]) -> int:
    statement = "SELECT task_id FROM workhorse.message WHERE id = ANY ($1) AND task_id IS NOT NULL"
    task_ids = [task_id for (task_id,) in database.run(statement, ids)]
    revocations.revoke(database, task_ids, wake=database.options.notify)
    return len(task_ids)
