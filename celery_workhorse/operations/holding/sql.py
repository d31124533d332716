"""The statements for pauses and held keys."""

from collections.abc import Sequence

from celery_workhorse.db.connection import Connection, Row, Runner
from celery_workhorse.db.database import Database
from celery_workhorse.operations.statements import Where, read

_PAUSE = "p.id, names[1], p.tags, paused_by, paused_at, nullif(until, 'infinity')"

# $1 has the names and $2 the tags. The task may have been renamed since it was paused.
_IS_SAME = "(names && $1 OR names = '{}' AND $1::text[] = '{}') AND tags = $2"

_UNTIL = "coalesce(now() + $4::float8 * interval '1 s', 'infinity')"

# One that has ended is used again, because its id still keeps its calls in their order.
_EXTEND = f"""
UPDATE workhorse.pause p
SET names = $1, until = {_UNTIL}, paused_by = $3,
    paused_at = CASE WHEN until > now() THEN paused_at ELSE now() END
WHERE {_IS_SAME} AND until < {_UNTIL} RETURNING {_PAUSE}
"""

_ADD = f"""
INSERT INTO workhorse.pause AS p (names, tags, paused_by, until) VALUES ($1, $2, $3, {_UNTIL})
RETURNING {_PAUSE}
"""

_OF_MESSAGES = f"""
SELECT DISTINCT ON (m.id) {_PAUSE}, m.id FROM workhorse.pause p, workhorse.message m
WHERE until > now() AND m.id = ANY ($1)
  AND workhorse.pause_matches(p.names, p.tags, m.task, m.mapped_task, m.tags)
ORDER BY m.id, until DESC
"""

_TASK_NAMES = """
SELECT json_object_keys(tasks) FROM workhorse.consumer WHERE json_typeof(tasks) = 'object'
UNION SELECT task FROM workhorse.task_parameters
UNION SELECT task FROM workhorse.contract_policy
UNION SELECT task FROM workhorse.attempt_counter
"""

_WAKE_WORKERS = """
SELECT pg_notify(workhorse.channel(queue), 'scheduled')
FROM (SELECT DISTINCT unnest(queues) FROM workhorse.consumer WHERE tasks IS NOT NULL) consumed (queue)
"""

# A call has a row for each encryption key that its key was made with.
_HELD_KEYS = """
SELECT d.task_id, d.task, d.died_at, (
    SELECT max((SELECT count(*) FROM workhorse.ordered_call WHERE key = own.key AND place > own.place))
    FROM workhorse.ordered_call own WHERE letter_id = d.id)
FROM workhorse.dead_letter d WHERE id IN (
    SELECT DISTINCT letter_id FROM workhorse.ordered_call WHERE letter_id IS NOT NULL ORDER BY 1 LIMIT $1)
ORDER BY d.id
"""

_HELD_BY_TASK = """
SELECT task, count(*) FROM workhorse.dead_letter
WHERE id IN (SELECT letter_id FROM workhorse.ordered_call WHERE letter_id IS NOT NULL) GROUP BY task
"""


def in_force(runner: Runner) -> list[Row]:
    return runner.run(f"SELECT {_PAUSE} FROM workhorse.pause p WHERE until > now() ORDER BY paused_at, id")


def of_messages(runner: Runner, message_ids: Sequence[int]) -> list[Row]:
    return runner.run(_OF_MESSAGES, list(message_ids))


def pause(
    connection: Connection, names: list[str], tags: list[str], actor: str, seconds: float | None
) -> tuple[Row, bool]:
    """The pause, and whether it is new or has been made longer."""
    # A queue's worth of tasks may all pause their kind at once.
    connection.run("SELECT FROM pg_advisory_xact_lock(hashtextextended('workhorse.pause', 0))")
    if extended := connection.run(_EXTEND, names, tags, actor, seconds):
        return extended[0], True
    if longer := connection.run(f"SELECT {_PAUSE} FROM workhorse.pause p WHERE {_IS_SAME}", names, tags):
        return longer[0], False
    return connection.run(_ADD, names, tags, actor, seconds)[0], True


def resume(runner: Runner, names: list[str], tags: list[str]) -> bool:
    statement = (
        f"UPDATE workhorse.pause SET until = '-infinity' WHERE {_IS_SAME} AND until > now() RETURNING 1"
    )
    return bool(runner.run(statement, names, tags))


def wake_workers(runner: Runner) -> None:
    runner.run(_WAKE_WORKERS)


def task_names(runner: Runner) -> list[str]:
    return [name for (name,) in runner.run(_TASK_NAMES)]


def has_call(database: Database, names: list[str]) -> bool:
    """It reads the whole queue if there is none."""
    statement = "SELECT EXISTS (SELECT FROM workhorse.message WHERE task = ANY ($1))"
    return bool(read(database, statement, names)[0][0])


def held_keys(database: Database, limit: int) -> list[Row]:
    return read(database, _HELD_KEYS, limit)


def holders_among(database: Database, letters: Where) -> int:
    holders = "SELECT letter_id FROM workhorse.ordered_call WHERE letter_id IS NOT NULL"
    if not read(database, f"{holders} LIMIT 1"):
        return 0
    statement = f"SELECT count(*) FROM workhorse.dead_letter t WHERE {letters} AND id IN ({holders})"
    return int(read(database, statement, *letters.params)[0][0])


def held_by_task(database: Database) -> dict[str, int]:
    return {row[0]: row[1] for row in read(database, _HELD_BY_TASK)}
