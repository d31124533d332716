"""Which tasks have an Ordered limit, for the calls whose producers do not know it."""

from collections.abc import Sequence
from typing import NamedTuple

from celery_workhorse.db.database import Database

# Begins the id of an Ordered limit, as functions/order_keys.sql has it.
PREFIX = "o"

# The calls that wait already keep later ones from starting too, until a worker has worked out their keys.
_RECORD = """
WITH changed AS (
    INSERT INTO workhorse.ordered_task AS stored
    SELECT * FROM unnest($1::text[], $2::text[], $3::boolean[]) given (task, limit_id, skips) ORDER BY task
    ON CONFLICT (task) DO UPDATE SET limit_id = excluded.limit_id, skips = excluded.skips
    WHERE (stored.limit_id, stored.skips) <> (excluded.limit_id, excluded.skips)
    RETURNING task, limit_id
)
UPDATE workhorse.message m SET order_limit = (SELECT limit_id FROM changed WHERE task = m.task)
WHERE id = ANY (ARRAY(
    SELECT id FROM workhorse.message
    WHERE EXISTS (SELECT FROM changed) AND task IN (SELECT task FROM changed) AND limit_keys IS NULL
    FOR UPDATE SKIP LOCKED))
"""

# Reading a queue of millions of messages is silent for longer than the usual deadline.
_DEADLINE_SECONDS = 600


class OrderedTask(NamedTuple):
    task: str
    limit_id: str
    # Whether the next call goes on after a dead letter.
    skips: bool


def record(database: Database, tasks: Sequence[OrderedTask]) -> None:
    if tasks:
        with database.transaction() as connection, connection.allowing(_DEADLINE_SECONDS):
            connection.run(_RECORD, *map(list, zip(*tasks, strict=True)))
