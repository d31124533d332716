"""Every table that holds something of a task, and the statement that erases it there.

A new table with a column ``tags`` belongs in ``OF_TASKS`` or ``OF_THE_TAG``, and one that names tasks by
their ids in ``BY_IDS``. Three hold only digests, on purpose: ``ended_task`` and ``import_receipt`` keep a
producer or an import from sending an erased task again, and ``erased_task`` ends the waits for its result.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from celery_workhorse.db import revocations
from celery_workhorse.db.chords import KEPT
from celery_workhorse.db.connection import Runner
from celery_workhorse.db.database import Database
from celery_workhorse.db.purging import IS_RUNNING
from celery_workhorse.db.tags import HAS_TAGS
from celery_workhorse.operations.statements import read

Home = Literal["broker", "results"]

# In all these statements, $1 is the tag as NAME=VALUE.
_HAS_TAG = HAS_TAGS.replace("?", "ARRAY[$1::text]")


class Table(NamedTuple):
    name: str
    # The field of the report that counts its rows.
    counted_as: str
    home: Home = "broker"
    has_tag: str = _HAS_TAG


DEAD_LETTERS = Table("dead_letter", "dead_letters")

# Their rows belong to a task, by `task_id`.
OF_TASKS = (
    DEAD_LETTERS,
    Table("attempt", "attempts"),
    Table("result", "results", "results"),
)

# Their rows are deleted for their tags alone.
OF_THE_TAG = (Table("schedule", "schedules"), Table("pause", "pauses"))

MESSAGES = Table("message", "waiting")
CHORD_PARTS = Table("chord_part", "chord_parts", "results", "$1 = ANY (tags)")

# Their rows hold a whole call.
OF_CALLS = (MESSAGES, DEAD_LETTERS)

# With them go the task's rows that have no tag of that name, such as an attempt from before it was declared.
_DELETE_OF_TASKS = """
WITH deleted AS (
    DELETE FROM workhorse.{} WHERE task_id = ANY ($2)
      AND ($1 = ANY (tags)
           OR NOT EXISTS (SELECT FROM unnest(tags) tag WHERE tag ^@ (split_part($1, '=', 1) || '=')))
    RETURNING $1 = ANY (tags) AS has_tag)
SELECT count(*) FILTER (WHERE has_tag) FROM deleted
"""

_HAS_ENDED = "NOT EXISTS (SELECT FROM workhorse.message WHERE task_id = t.task_id)"

_NAMES_THEM = "workhorse.id_buckets(members || body) && workhorse.id_buckets($1) AND members || body && $1"

# In these, $1 is the ids of erased tasks. A task that is still live keeps what its ending removes.
BY_IDS: dict[Home, Sequence[str]] = {
    "broker": (
        f"DELETE FROM workhorse.revocation t WHERE task_id = ANY ($1) AND {_HAS_ENDED}",
        f"DELETE FROM workhorse.unique_task t WHERE task_id = ANY ($1) AND {_HAS_ENDED}",
        f"DELETE FROM workhorse.unique_key t WHERE task_id = ANY ($1) AND {_HAS_ENDED}",
        "UPDATE workhorse.unique_key SET keep_until = NULL WHERE task_id = ANY ($1)",
        """
        UPDATE workhorse.lost_worker SET held = (
            SELECT coalesce(json_agg(one), '[]') FROM json_array_elements(held) one
            WHERE (one ->> 0 = ANY ($1)) IS NOT TRUE)
        WHERE EXISTS (SELECT FROM json_array_elements(held) one WHERE one ->> 0 = ANY ($1))
        """,
    ),
    "results": (
        "INSERT INTO workhorse.erased_task SELECT now(), hashtextextended(unnest($1::text[]), 0)",
        f"DELETE FROM workhorse.chord_history WHERE {_NAMES_THEM} AND members <@ $1",
        f"""
        UPDATE workhorse.chord_history
        SET members = ARRAY(SELECT id FROM unnest(members) id WHERE id <> ALL ($1)),
            body = ARRAY(SELECT id FROM unnest(body) id WHERE id <> ALL ($1))
        WHERE {_NAMES_THEM}
        """,
        # A saved group holds only ids. One that has another's task too stays.
        """
        DELETE FROM workhorse.result_group WHERE (
            SELECT bool_or(word = ANY ($1)) AND NOT bool_or(word <> ALL ($1) AND (
                EXISTS (SELECT FROM workhorse.result WHERE task_id = word)
                OR EXISTS (SELECT FROM workhorse.message WHERE task_id = word)))
            FROM unnest(string_to_array(encode(meta, 'escape'), '"')) word)
        """,
    ),
}

# The chord must still count the member, or the others would wait for ever.
# As in functions/without_erased.sql.
_EMPTY_PARTS = f"""
WITH emptied AS (
    UPDATE workhorse.chord_part
    SET task_id = 'erased-' || hashtextextended(task_id, 0), state = 'REVOKED', value = '', tags = NULL
    WHERE {CHORD_PARTS.has_tag} RETURNING group_id)
SELECT group_id, count(*) FROM emptied GROUP BY group_id
"""

_DELETE_EMPTIED_CHORDS = f"""
SELECT workhorse.delete_chords(ARRAY(
    SELECT id FROM unnest($1::text[]) id
    WHERE id ^@ '{KEPT}'
      AND NOT EXISTS (SELECT FROM workhorse.chord_part WHERE group_id = id AND value <> '')))
"""

IS_REVOKED_RUN = f"""{IS_RUNNING} AND EXISTS (
    SELECT FROM workhorse.revocation r
    WHERE r.task_id = message.task_id AND revoked_at >= enqueued_at AND erased_by IS NOT NULL)"""

# A backlog that has been woken must pass that on, so it is left to the worker that it has woken.
_DELETE_BACKLOGS = """
DELETE FROM workhorse.limit_backlog WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM workhorse.limit_backlog b
    WHERE limit_keys = ANY ($1) AND woken_at IS NULL AND NOT EXISTS (
        SELECT FROM workhorse.message
        WHERE due_at = 'infinity' AND blocked_on = 'limit' AND blocked_value = ARRAY[b.limit_keys])
    FOR UPDATE SKIP LOCKED))
"""

# The keys of one read are held in memory.
_MOST_READ = 100_000


class LiveMessage(NamedTuple):
    id: int
    task_id: str
    limit_keys: str | None
    is_running: bool


def count(database: Database, table: Table, tag: str, condition: str = "true") -> int:
    statement = f"SELECT count(*) FROM workhorse.{table.name} WHERE {table.has_tag} AND {condition}"
    return int(read(database, statement, tag)[0][0])


def task_ids(database: Database, table: Table, tag: str) -> list[str]:
    """Some of them, if there are very many."""
    rows = f"SELECT task_id FROM workhorse.{table.name} WHERE {table.has_tag} AND task_id IS NOT NULL"
    return sorted({task_id for (task_id,) in read(database, f"{rows} LIMIT {_MOST_READ}", tag)})


def live_messages(database: Database, tag: str, after: int) -> list[LiveMessage]:
    statement = (
        f"SELECT id, task_id, limit_keys, {IS_RUNNING} FROM workhorse.message "
        f"WHERE {_HAS_TAG} AND task_id IS NOT NULL AND id + 0 > $2 ORDER BY id + 0 LIMIT {_MOST_READ}"
    )
    return [LiveMessage._make(row) for row in read(database, statement, tag, after)]


def revoke(transaction: Runner, task_ids: Sequence[str], name: str) -> None:
    """From now on the endings of these tasks keep nothing."""
    revocations.revoke(transaction, task_ids)
    transaction.run(
        "UPDATE workhorse.revocation SET erased_by = $2 WHERE task_id = ANY ($1)", list(task_ids), name
    )


def delete_of_tasks(runner: Runner, table: Table, tag: str, task_ids: Sequence[str]) -> int:
    return int(runner.run(_DELETE_OF_TASKS.format(table.name), tag, list(task_ids))[0][0])


def delete(runner: Runner, table: Table, tag: str, condition: str = "true") -> int:
    statement = f"DELETE FROM workhorse.{table.name} WHERE {table.has_tag} AND {condition} RETURNING 1"
    return len(runner.run(statement, tag))


def empty_chord_parts(transaction: Runner, tag: str) -> int:
    counts = {row[0]: row[1] for row in transaction.run(_EMPTY_PARTS, tag)}
    if counts:
        transaction.run(_DELETE_EMPTIED_CHORDS, list(counts))
    return int(sum(counts.values()))


def delete_backlogs(runner: Runner, limit_keys: Sequence[str]) -> None:
    runner.run(_DELETE_BACKLOGS, list(limit_keys))


def free_slots(runner: Runner, keys: Sequence[str]) -> int:
    """Those that only wait for their time. A sweep then removes them. Returns how many are free."""
    statement = "UPDATE workhorse.limit_slot SET free_at = now() WHERE key = ANY ($1) AND free_at > now()"
    runner.run(statement, list(keys))
    return int(runner.run("SELECT count(*) FROM workhorse.limit_slot WHERE free_at <= now()")[0][0])
