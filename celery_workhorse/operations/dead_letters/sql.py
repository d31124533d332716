"""Finding, redriving and discarding dead letters."""

import dataclasses
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from celery_workhorse.db.connection import Runner
from celery_workhorse.db.database import Database
from celery_workhorse.operations import filters
from celery_workhorse.operations.scans import Rows
from celery_workhorse.operations.statements import read
from celery_workhorse.operations.stored_rows import Content, WithheldErrors

_LISTED = """
SELECT id, task_id, task, contract_version, queue, reason, workhorse.error_type(error), enqueued_at, died_at,
    tags, release
FROM workhorse.dead_letter
"""

# In order, so that two operators who lock the same letters cannot deadlock.
_LETTERS = """
SELECT id, task_id, queue, reason, envelope, body FROM workhorse.dead_letter WHERE id = ANY ($1) ORDER BY id
"""

# Envelopes go as bytes, which psycopg need not escape. A redrive overrules an earlier revoke.
_REDRIVE = """
WITH moved AS (
    DELETE FROM workhorse.dead_letter WHERE id = ANY ($1)
    RETURNING id, priority, task, task_id, contract_version, envelope, body, tags, limit_keys
), unrevoked AS (
    DELETE FROM workhorse.revocation r WHERE task_id IN (SELECT task_id FROM moved)
      AND NOT EXISTS (SELECT FROM workhorse.message WHERE task_id = r.task_id)
)
INSERT INTO workhorse.message
    (queue, priority, due_at, task, task_id, contract_version, envelope, body, tags, limit_keys)
SELECT copy.queue, priority, copy.due_at, task, task_id, contract_version,
    coalesce(convert_from(nullif(copy.envelope, ''), 'UTF8'), moved.envelope), body, tags, limit_keys
FROM unnest($1::bigint[], $2::text[], $3::timestamptz[], $4::bytea[]) copy (id, queue, due_at, envelope)
JOIN moved USING (id)
ORDER BY id
"""

# The row stays, as that of a task which has stored nothing yet: its revision must go on rising.
_REOPEN_RESULTS = """
UPDATE workhorse.result
SET state = NULL, attempt = NULL, stored_at = NULL, content_type = NULL, meta = NULL,
    expires_at = now() + interval '1 day'
WHERE task_id = ANY (ARRAY(
    SELECT task_id FROM workhorse.result WHERE task_id = ANY ($1) AND state <> 'SUCCESS'
    ORDER BY task_id FOR NO KEY UPDATE))
"""

# A chord whose members have all returned is being ended by a worker at this moment.
_CHORDS = """
SELECT group_id, state = 'open' AND (returned >= size + added) IS NOT TRUE
FROM workhorse.chord WHERE group_id = ANY ($1) ORDER BY group_id
"""

_AWAIT_AGAIN = """
WITH withdrawn AS (
    DELETE FROM workhorse.chord_part
    WHERE (group_id, task_id) IN (SELECT * FROM unnest($1::text[], $2::text[])) AND state <> 'SUCCESS'
    RETURNING group_id
)
UPDATE workhorse.chord c SET returned = returned - w.n
FROM (SELECT group_id, count(*) AS n FROM withdrawn GROUP BY group_id) w WHERE w.group_id = c.group_id
"""

# Without its row, a chord would open anew for the detached member and keep its unredacted result.
_KEEP_ENDED = """
INSERT INTO workhorse.chord AS c (group_id, state, expires_at)
SELECT DISTINCT unnest($1::text[]), 'failed', now() + interval '30 days' ORDER BY 1
ON CONFLICT (group_id) DO UPDATE SET expires_at = greatest(c.expires_at, excluded.expires_at)
"""


# The text of an error that is withheld must not be found by a search either. A message's own label marks
# keys, and so may the contract of the task whose result it was given.
_IS_SHOWN = r"""(
    split_part(left(error, 200), '(', 1) = ANY ({types})
    OR task <> ALL ({tasks})
      AND (strpos(envelope, 'sensitive') = 0 OR envelope !~ E'sensitive\\\\" ?: ?[{{] ?\\\\')
      AND ({keys}::text[] = '{{}}' OR strpos(envelope, '"parent_id":null') > 0 OR NOT EXISTS (
          SELECT FROM unnest({keys}::text[]) key WHERE envelope ~ '"parent_id": ?"'
            AND (envelope ~ '"compression": ?"' OR position(convert_to(key, 'UTF8') IN body) > 0))))"""

# workhorse.error_type is slow on many rows, so these two spare most rows its patterns.
# Only pydantic's error does not spell out its type.
_HAS_TYPE = """CASE
    WHEN starts_with(error, ? || '(') AND ? <> 'RedactedTaskError' THEN true
    WHEN strpos(left(error, 200), ?) > 0 OR ? = 'ValidationError' THEN workhorse.error_type(error) = ?
    END"""
_NAMES_TYPE = """CASE
    WHEN starts_with(error, 'RedactedTaskError(') OR strpos(left(error, 200), '(') = 0 THEN left(error, 200)
    ELSE split_part(left(error, 200), '(', 1) || '(' END"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Filter(filters.Filter):
    reason: str | None = None
    # The error's type, and a part of its text in any case.
    error: str | None = None
    text: str | None = None
    # These two are alternatives to each other: a letter matches if it is in either.
    task_ids: Sequence[str] | None = None
    letter_ids: Sequence[int] | None = None

    def rows(self, withheld: WithheldErrors | None = None) -> Rows:
        where = self.where("dead_letter").add("reason = ?", self.reason)
        # What is no name must not be compared with the start of a text that is withheld.
        where.add(
            _HAS_TYPE if str(self.error).isidentifier() else "workhorse.error_type(error) = ?", self.error
        )
        if self.text is not None:
            assert withheld is not None
            tasks, keys, types = map(where.param, withheld)
            # The case keeps the costly part for the few rows whose text matches.
            is_shown = _IS_SHOWN.format(tasks=tasks, keys=keys, types=types)
            matches = " OR ".join(
                f"strpos(lower(error), lower({where.param(form)})) > 0" for form in _stored_forms(self.text)
            )
            where.conditions.append(f"CASE WHEN {matches} THEN {is_shown} END")
        if self.task_ids is not None:
            tasks, letters = where.param(list(self.task_ids)), where.param(list(self.letter_ids or ()))
            where.conditions.append(f"(task_id = ANY ({tasks}) OR task_id IS NULL AND id = ANY ({letters}))")
        elif self.letter_ids is not None:
            where.add("id = ANY (?)", list(self.letter_ids))
        return self.rows_in("dead_letter", where)


def _stored_forms(text: str) -> list[str]:
    """An error is stored as its repr. The text may be copied from that, or from a log, without escapes."""
    invisible_escaped = "".join(one if one.isprintable() else repr(one)[1:-1] for one in text)
    all_escaped = "".join(repr(one)[1:-1] for one in text)
    return sorted({text, invisible_escaped, all_escaped, all_escaped.replace("'", "\\'")})


class Group(NamedTuple):
    task: str | None
    error_type: str | None
    dead_letters: int
    first_died_at: datetime
    last_died_at: datetime


class DeadLetterSummary(NamedTuple):
    letter_id: int
    task_id: str | None
    task: str | None
    version: str | None
    queue: str
    reason: str
    error_type: str | None
    enqueued_at: datetime
    died_at: datetime
    tags: list[str] | None
    release: str | None


class DeadLetterRow(NamedTuple):
    letter_id: int
    task_id: str | None
    queue: str
    reason: str
    envelope: str
    body: bytes


class RedrivenMessage(NamedTuple):
    """The new message that a redrive makes of a dead letter."""

    letter_id: int
    queue: str
    due_at: datetime | None
    # Empty keeps the letter's own.
    envelope: bytes


def summaries(runner: Runner, chosen: Filter) -> list[DeadLetterSummary]:
    """For a filter by ids. Newest first."""
    where = chosen.rows().where
    # The expression keeps the planner from walking the primary key.
    statement = f"{_LISTED} WHERE {where} ORDER BY id + 0 DESC"
    return [DeadLetterSummary._make(row) for row in runner.run(statement, *where.params)]


def groups(database: Database, rows: Rows, newest: int | None) -> list[Group]:
    """The largest first. With ``newest``, only of the matching letters among that many."""
    last = database.run("SELECT coalesce(max(id), 0) FROM workhorse.dead_letter")[0][0]
    where = rows.between(0 if newest is None or rows.is_indexed else last - newest + 1, last)
    statement = (
        "SELECT task, workhorse.error_type(error), sum(n)::bigint, min(first), max(last) FROM ("
        f"SELECT task, {_NAMES_TYPE} AS error, count(*) AS n, min(died_at) AS first, max(died_at) AS last "
        f"FROM workhorse.dead_letter t WHERE {where} GROUP BY 1, 2) alike GROUP BY 1, 2 ORDER BY 3 DESC, 1, 2"
    )
    return [Group._make(row) for row in read(database, statement, *where.params)]


def content(runner: Runner, letter_id: int) -> Content | None:
    statement = "SELECT envelope, body, error, traceback FROM workhorse.dead_letter WHERE id = $1"
    return next(map(Content._make, runner.run(statement, letter_id)), None)


def letters(runner: Runner, letter_ids: Sequence[int], *, lock: bool) -> list[DeadLetterRow]:
    return [DeadLetterRow._make(row) for row in runner.run(_LETTERS + "FOR UPDATE" * lock, list(letter_ids))]


def route(runner: Runner, exchange: str, routing_key: str) -> list[str]:
    queues: list[str] = runner.run("SELECT workhorse.route($1, $2)", exchange, routing_key)[0][0]
    return queues


def redrive(runner: Runner, copies: Sequence[RedrivenMessage]) -> None:
    runner.run(_REDRIVE, *map(list, zip(*copies, strict=True)))


def discard(runner: Runner, letter_ids: Sequence[int]) -> list[tuple[int, str | None]]:
    """Returns the id and the task id of each dead letter that was deleted."""
    statement = "DELETE FROM workhorse.dead_letter WHERE id = ANY ($1) RETURNING id, task_id"
    return [(letter_id, task_id) for letter_id, task_id in runner.run(statement, list(letter_ids))]


def reopen_results(runner: Runner, task_ids: Sequence[str]) -> None:
    runner.run(_REOPEN_RESULTS, list(task_ids))


def chords(runner: Runner, group_ids: Sequence[str], *, lock: bool) -> dict[str, bool]:
    """Tells, for each group that is a stored chord, whether it still waits for members."""
    rows = runner.run(_CHORDS + "FOR NO KEY UPDATE" * lock, list(group_ids))
    return {row[0]: row[1] for row in rows}


def await_again(runner: Runner, members: Sequence[tuple[str, str]]) -> None:
    """Make open chords, which the caller has locked, forget that these (group id, task id) failed."""
    runner.run(_AWAIT_AGAIN, *map(list, zip(*members, strict=True)))


def keep_ended(runner: Runner, group_ids: Sequence[str]) -> None:
    runner.run(_KEEP_ENDED, list(group_ids))
