"""What workers do about pauses. functions/set_aside.sql and resume_paused.sql do the most of it."""

from collections.abc import Sequence

from celery_workhorse.db.connection import Runner

# The reason for which a paused message is blocked, and for which a claim or a start does not deliver it.
PAUSED = "paused"

# The pause may have ended since the start that found it.
_SET_ASIDE = """
SELECT workhorse.set_aside($1, ARRAY[$2::bigint], false), set_config('synchronous_commit', 'off', true),
    CASE WHEN $4 THEN pg_notify(workhorse.channel($3), 'scheduled') END
"""

_ADD_NAMES = """
UPDATE workhorse.pause SET names = names || ARRAY(SELECT unnest($1::text[]) EXCEPT SELECT unnest(names))
WHERE names && $1 AND NOT names @> $1
"""

_PRUNE = """
DELETE FROM workhorse.pause p WHERE until <= now() AND (
    SELECT true FROM workhorse.message
    WHERE due_at = 'infinity' AND blocked_on = 'paused' AND blocked_value = ARRAY[p.id::text] COLLATE "C"
    ORDER BY queue, priority, id LIMIT 1) IS NULL
"""


def set_aside(runner: Runner, holder: str, message_id: int, queue: str, *, wake: bool) -> None:
    """Hand back a message that was claimed before its pause began."""
    runner.run(_SET_ASIDE, holder, message_id, queue, wake, prepare=True)


def note_mapped_task(runner: Runner, holder: str, message_id: int, task: str) -> None:
    statement = "UPDATE workhorse.message SET mapped_task = $3 WHERE id = $2 AND (consumer = $1) IS TRUE"
    runner.run(statement, holder, message_id, task, prepare=True)


def add_names(runner: Runner, names: Sequence[str]) -> None:
    """Make the pauses of a renamed task hold its calls under all of its names."""
    runner.run(_ADD_NAMES, list(names))


def prune(runner: Runner) -> None:
    """Remove the pauses that have ended, and whose calls are all ready again."""
    runner.run(_PRUNE)
