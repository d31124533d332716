"""What became of the tasks of an entry's last tick."""

from collections.abc import Mapping, Sequence

from celery_workhorse.beat.beat_entries import MOST_TASK_IDS
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.statements import read
from celery_workhorse.operations.tasks import sql as task_sql
from celery_workhorse.operations.tasks import task_states

# Nothing is left of its tasks, or they left nothing.
SENT = "sent"

# A canvas has the first of these that any of its tasks has.
_PRECEDENCE = ("dead", "failed", "running", "claimed", "ready", "blocked", "scheduled", "revoked")

_DEAD = "SELECT task_id FROM workhorse.dead_letter WHERE task_id = ANY ($1)"

_LAST_ATTEMPTS = """
SELECT wanted, (SELECT outcome FROM workhorse.attempt WHERE task_id = wanted ORDER BY id + 0 DESC LIMIT 1)
FROM unnest($1::text[]) wanted
"""

_RESULTS = "SELECT task_id, state FROM workhorse.result WHERE task_id = ANY ($1) AND state IS NOT NULL"


def states_of(admin: Admin, task_ids: list[str]) -> dict[str, str]:
    """Reads in the order in which a task moves, so that one which moves meanwhile is not missed."""
    if not task_ids:
        return {}
    live = {str(task.task_id): task.state for task in task_sql.live(admin.database, task_ids)}
    dead = {task_id: "dead" for (task_id,) in read(admin.database, _DEAD, task_ids)}
    attempts = read(admin.database, _LAST_ATTEMPTS, task_ids)
    ended = {task_id: task_states.after(outcome) for task_id, outcome in attempts if outcome}
    results = {key: task_states.of_result(state) for key, state in read(admin.results, _RESULTS, task_ids)}
    return {**results, **ended, **dead, **live}


def of_tick(task_ids: Sequence[str], states: Mapping[str, str]) -> tuple[str, str | None]:
    """Also returns the task that shows it best. The ids have a canvas's last tasks first."""
    for state in _PRECEDENCE:
        # The steps after a failed one have its error too.
        if found := [task_id for task_id in task_ids if states.get(task_id) == state]:
            return state, found[-1]
    last = next(iter(task_ids), None)
    has_succeeded = last and states.get(last) == "succeeded" and len(task_ids) < MOST_TASK_IDS
    return "succeeded" if has_succeeded else SENT, last
