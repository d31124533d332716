"""The traces that the steps of a canvas leave. No table holds a canvas whole."""

from collections.abc import Sequence
from typing import NamedTuple

from celery_workhorse.db.chords import KEPT
from celery_workhorse.db.connection import Runner

# A quick search reads this many rows at each end of a table.
SEARCHED_ROWS = 5_000

# A larger body or result is not read just to draw a picture.
_MAX_BYTES = 256 * 1024

# A quick search passes over a larger body.
_SEARCHED_BYTES = 32 * 1024

_CONTENT = f"""
SELECT task_id, task, envelope,
    CASE WHEN octet_length(body) <= {_MAX_BYTES} OR task_id = ANY ($2) THEN body ELSE '' END
FROM workhorse.{{table}} WHERE task_id = ANY ($1) AND task IS NOT NULL ORDER BY id + 0
"""

_ATTEMPTS = """
SELECT task_id, task, outcome, parent_id, root_id FROM unnest($1::text[]) wanted, LATERAL (
    SELECT * FROM workhorse.attempt WHERE task_id = wanted ORDER BY id + 0 DESC LIMIT 1) last
"""

_CHILDREN = """
SELECT parent, task_id FROM unnest($1::text[]) parent, LATERAL (
    SELECT task_id FROM workhorse.attempt
    WHERE hashtextextended(parent_id, 0) = hashtextextended(parent, 0) AND parent_id IS NOT NULL
      AND (parent_id = parent) IS TRUE AND task_id <> parent
    LIMIT $2) child
"""

_RESULTS = f"""
SELECT task_id, task, state, content_type, CASE WHEN octet_length(meta) <= {_MAX_BYTES} THEN meta ELSE '' END
FROM workhorse.result WHERE task_id = ANY ($1) AND state IS NOT NULL AND (expires_at <= now()) IS NOT TRUE
"""

_ENDED_CHORDS = """
SELECT group_id, members[:$2] || ARRAY(SELECT unnest(members) INTERSECT SELECT unnest($1::text[])), body[:$2],
    cardinality(members)
FROM workhorse.chord_history WHERE workhorse.id_buckets(members || body) && workhorse.id_buckets($1::text[])
  AND EXISTS (SELECT unnest(members || body) INTERSECT SELECT unnest($1::text[]))
"""

# Open chords are few, and their parts have an index only by chord.
_OPEN_CHORDS = f"""
SELECT group_id FROM (
    SELECT group_id FROM workhorse.chord WHERE state = 'open' ORDER BY expires_at DESC LIMIT {SEARCHED_ROWS}
) c
WHERE (SELECT true FROM workhorse.chord_part WHERE group_id = c.group_id AND task_id = ANY ($1) LIMIT 1)
"""

# The failed ones first, as they are what an operator looks for.
_PARTS = """
(SELECT member_id FROM workhorse.chord_failure WHERE group_id IN ($1, $2) LIMIT $3)
UNION ALL (SELECT task_id FROM workhorse.chord_part WHERE group_id = $1 LIMIT $3)
"""

_BOTH_ENDS = """(
    (SELECT * FROM workhorse.{table} ORDER BY id LIMIT $3)
    UNION ALL (SELECT * FROM workhorse.{table} ORDER BY id DESC LIMIT $3))"""

_MENTIONS = """
SELECT task_id FROM {rows} t WHERE task_id IS NOT NULL AND EXISTS (
    SELECT FROM unnest($1::text[]) wanted
    WHERE strpos(envelope, wanted) > 0
       OR octet_length(body) <= {max_bytes} AND position(convert_to(wanted, 'UTF8') IN body) > 0)
LIMIT $2
"""


class Content(NamedTuple):
    task_id: str
    task: str
    envelope: str
    # Empty if it is large.
    body: bytes


class LastAttempt(NamedTuple):
    task_id: str
    task: str
    outcome: str
    parent_id: str | None
    root_id: str | None


class Result(NamedTuple):
    task_id: str
    task: str | None
    state: str
    content_type: str
    meta: bytes


class EndedChord(NamedTuple):
    group_id: str
    members: list[str]
    body: list[str]
    size: int


def contents(runner: Runner, table: str, task_ids: Sequence[str], whole: Sequence[str]) -> list[Content]:
    """The bodies of the tasks in ``whole`` are read however large they are."""
    rows = runner.run(_CONTENT.format(table=table), list(task_ids), list(whole))
    return [Content._make(row) for row in rows]


def last_attempts(runner: Runner, task_ids: Sequence[str]) -> list[LastAttempt]:
    return [LastAttempt._make(row) for row in runner.run(_ATTEMPTS, list(task_ids))]


def errbacks(runner: Runner, task_ids: Sequence[str]) -> list[str]:
    """The ids of the tasks that any failure of these has sent."""
    statement = "SELECT unnest(errbacks) FROM workhorse.attempt WHERE task_id = ANY ($1)"
    return [task_id for (task_id,) in runner.run(statement, list(task_ids))]


def children(runner: Runner, task_ids: Sequence[str], limit: int) -> list[tuple[str, str]]:
    """The parent's id and the child's, from the history, with at most ``limit`` for each parent."""
    return [(parent, child) for parent, child in runner.run(_CHILDREN, list(task_ids), limit)]


def results(runner: Runner, task_ids: Sequence[str]) -> list[Result]:
    return [Result._make(row) for row in runner.run(_RESULTS, list(task_ids))]


def ended_chords(runner: Runner, task_ids: Sequence[str], limit: int) -> list[EndedChord]:
    """Those that one of the tasks is a member or the body of, with these members and ``limit`` others."""
    return [EndedChord._make(row) for row in runner.run(_ENDED_CHORDS, list(task_ids), limit)]


def open_chords(runner: Runner, member_ids: Sequence[str]) -> list[str]:
    return [group_id for (group_id,) in runner.run(_OPEN_CHORDS, list(member_ids))]


def returned_members(runner: Runner, group_id: str, limit: int) -> list[str]:
    return [task_id for (task_id,) in runner.run(_PARTS, group_id, KEPT + group_id, limit)]


def mentioning(runner: Runner, table: str, ids: Sequence[str], limit: int, *, everywhere: bool) -> list[str]:
    """The tasks whose messages hold one of the ids. Those in a compressed body are not seen."""
    if everywhere:
        statement = _MENTIONS.format(rows=f"workhorse.{table}", max_bytes=2**30)
        found = runner.run(statement, list(ids), limit)
    else:
        statement = _MENTIONS.format(rows=_BOTH_ENDS.format(table=table), max_bytes=_SEARCHED_BYTES)
        found = runner.run(statement, list(ids), 2 * limit, SEARCHED_ROWS)
    return [task_id for (task_id,) in found]


def is_searched_whole(runner: Runner, table: str) -> bool:
    """Whether a quick search sees all of the table."""
    statement = (
        "SELECT count(*) <= $1 AND coalesce(max(size), 0) <= $2 FROM ("
        f"SELECT octet_length(body) AS size FROM workhorse.{table} ORDER BY id DESC LIMIT $1 + 1) newest"
    )
    return bool(runner.run(statement, 2 * SEARCHED_ROWS, _SEARCHED_BYTES)[0][0])
