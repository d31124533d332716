"""What an action on some dead letters means for the chords that they have failed."""

from typing import NamedTuple

from celery_workhorse.operations import statements
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.dead_letters import failed_chords_sql, redrive
from celery_workhorse.operations.selections import Selection


class ChordEffects(NamedTuple):
    # How many of the chosen letters have failed a chord that can be resumed, and how many chords those are.
    members: int = 0
    chords: int = 0
    # The letters that were not chosen and have failed the same chords. Resuming sends them too.
    others: tuple[str, ...] = ()
    # How many belong to a chord that still waits for other members, and will fail without them.
    awaited: int = 0


def of(admin: Admin, selection: Selection) -> ChordEffects:
    if admin.results is not admin.database:
        # A chord is kept only beside its dead letters.
        return ChordEffects()
    where = selection.rows.between(0, selection.through)
    with statements.transaction(admin.database) as connection:
        statement = (
            f"SELECT task_id FROM workhorse.dead_letter t WHERE {where} "
            "AND task_id IN (SELECT task_id FROM workhorse.chord_failure)"
        )
        chosen = [task_id for (task_id,) in connection.run(statement, *where.params)]
        failures = failed_chords_sql.failures(connection, chosen)
        members = {one.task_id for one in failures if one.has_ended}
        kept, together = redrive.failed_together(connection, list(members))
    awaited = {one.task_id for one in failures} - members
    return ChordEffects(len(members), len(kept), tuple(sorted(together - members)), len(awaited))
