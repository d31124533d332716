"""The chords that are kept after they have failed, and the dead letters that each is kept for."""

from collections.abc import Sequence
from typing import NamedTuple

from celery_workhorse.db.chords import KEPT
from celery_workhorse.db.connection import Runner

# A row is written before its ending, so it counts only if that ending has stored the member's failure.
_FAILURES = """
SELECT group_id, member_id, f.task_id FROM workhorse.chord_failure f
WHERE f.task_id = ANY ($1) AND (
    SELECT state <> 'SUCCESS' FROM workhorse.chord_part WHERE group_id = f.group_id AND task_id = f.member_id)
"""

_CAUSES = """
SELECT p.task_id, f.task_id FROM workhorse.chord_part p
LEFT JOIN workhorse.chord_failure f ON f.group_id = p.group_id AND f.member_id = p.task_id
WHERE p.group_id = ANY ($1) AND p.state <> 'SUCCESS' ORDER BY 1, 2
"""

# Not one that failed before all its members had returned, or whose signature has been applied again since.
_RESUMABLE = f"""
SELECT group_id FROM workhorse.chord kept
WHERE group_id = ANY ($1) AND state = 'kept' AND returned >= size + added AND NOT EXISTS (
    SELECT FROM workhorse.chord WHERE group_id = substr(kept.group_id, {len(KEPT) + 1}) AND state <> 'failed')
ORDER BY group_id
"""

_REOPEN = f"""
WITH kept AS (DELETE FROM workhorse.chord WHERE group_id = ANY ($1) RETURNING *), parts AS (
    UPDATE workhorse.chord_part SET group_id = substr(group_id, {len(KEPT) + 1}) WHERE group_id = ANY ($1)
), failures AS (
    UPDATE workhorse.chord_failure SET group_id = substr(group_id, {len(KEPT) + 1}) WHERE group_id = ANY ($1)
)
INSERT INTO workhorse.chord (group_id, size, added, returned, result_bytes, header, body, expires_at)
SELECT substr(group_id, {len(KEPT) + 1}), size, added, returned, result_bytes, header, body,
    now() + interval '30 days'
FROM kept
ON CONFLICT (group_id) DO UPDATE
SET (state, size, added, returned, result_bytes, header, body, expires_at) = (
    'open', excluded.size, excluded.added, excluded.returned, excluded.result_bytes, excluded.header,
    excluded.body, excluded.expires_at)
"""

_DELETE_UNNEEDED = f"""
SELECT workhorse.delete_chords(ARRAY(
    SELECT id FROM unnest($1::text[]) id
    WHERE starts_with(id, '{KEPT}') AND NOT EXISTS (SELECT FROM workhorse.chord_failure WHERE group_id = id)))
"""


class Failure(NamedTuple):
    """The dead letter of ``task_id`` is why a chord's member has failed."""

    stored_id: str
    member_id: str
    task_id: str

    @property
    def group_id(self) -> str:
        return self.stored_id.removeprefix(KEPT)

    @property
    def has_ended(self) -> bool:
        return self.stored_id.startswith(KEPT)


def failures(runner: Runner, task_ids: Sequence[str]) -> list[Failure]:
    return [Failure._make(row) for row in runner.run(_FAILURES, list(task_ids))]


def causes(runner: Runner, stored_ids: Sequence[str]) -> list[tuple[str, str | None]]:
    """Each failed member of these chords, with a task whose dead letter is why, or with None."""
    return [(member, cause) for member, cause in runner.run(_CAUSES, list(stored_ids))]


def resumable(runner: Runner, stored_ids: Sequence[str], *, lock: bool) -> set[str]:
    return {row[0] for row in runner.run(_RESUMABLE + "FOR UPDATE" * lock, list(stored_ids))}


def reopen(runner: Runner, stored_ids: Sequence[str]) -> None:
    """Put kept chords back as they were before their end, with their failed parts."""
    runner.run(_REOPEN, list(stored_ids))


def forget(runner: Runner, task_ids: Sequence[str]) -> None:
    """These tasks have no dead letter any more. A chord that was kept only for them is deleted."""
    statement = "DELETE FROM workhorse.chord_failure WHERE task_id = ANY ($1) RETURNING group_id"
    if stored_ids := {row[0] for row in runner.run(statement, list(task_ids))}:
        runner.run(_DELETE_UNNEEDED, sorted(stored_ids))
