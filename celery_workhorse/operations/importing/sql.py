"""The statements of ``queues import``: its lock, its receipts, and the messages that it enqueues."""

from collections import Counter
from collections.abc import Collection, Sequence
from uuid import UUID

from celery_workhorse.db import publishing
from celery_workhorse.db.connection import Connection, Runner
from celery_workhorse.db.errors import StatementError
from celery_workhorse.db.publishing import Outgoing

# The classes "data exception" and "program limit exceeded". The empty one never reached the server.
_CAUSED_BY_A_VALUE = ("22", "54", "")

_ADOPT = """
UPDATE workhorse.import_receipt SET run = $1 WHERE id = ANY (ARRAY(
    SELECT id
    FROM (SELECT fingerprint, count(*) AS copies FROM unnest($2::uuid[]) fingerprint GROUP BY 1) met,
    LATERAL (
        SELECT id FROM workhorse.import_receipt WHERE fingerprint = met.fingerprint AND run <> $1 LIMIT copies
    ) earlier))
RETURNING fingerprint
"""


def lock(connection: Connection) -> None:
    """Imports take turns. A killed one's last commit has also landed or failed by the time this returns."""
    connection.run("SELECT FROM pg_advisory_xact_lock(hashtextextended('workhorse.import', 0))")


def adopt_receipts(connection: Connection, run: UUID, fingerprints: Sequence[UUID]) -> Counter[UUID]:
    """How many messages with each fingerprint other runs have enqueued. A receipt counts once in a run."""
    rows = connection.run(_ADOPT, run, list(fingerprints)) if fingerprints else []
    return Counter(fingerprint for (fingerprint,) in rows)


def add_receipts(connection: Connection, run: UUID, fingerprints: Sequence[UUID]) -> None:
    statement = "INSERT INTO workhorse.import_receipt (run, fingerprint) SELECT $1, unnest($2::uuid[])"
    connection.run(statement, run, list(fingerprints))


def delete_receipts(connection: Connection, run: UUID) -> None:
    connection.run("DELETE FROM workhorse.import_receipt WHERE run = $1", run)


def enqueue(connection: Connection, messages: Sequence[Outgoing], *, wake: str | None) -> list[bool]:
    """Whether each was written. One that the database cannot hold does not keep the others out."""
    if not messages:
        return []
    connection.run("SAVEPOINT enqueue")
    try:
        publishing.publish_many(connection, messages, wake=wake)
    except StatementError as error:
        if error.sqlstate[:2] not in _CAUSED_BY_A_VALUE:
            raise
    else:
        connection.run("RELEASE enqueue")
        return [True] * len(messages)
    connection.run_script("ROLLBACK TO enqueue; RELEASE enqueue")
    if not (half := len(messages) // 2):
        return [False]
    return enqueue(connection, messages[:half], wake=wake) + enqueue(connection, messages[half:], wake=wake)


def known_chords(runner: Runner, group_ids: Collection[str]) -> set[str]:
    """Those that were begun on this backend. Only their beginning gives them a size."""
    statement = "SELECT group_id FROM workhorse.chord WHERE group_id = ANY ($1::text[]) AND size IS NOT NULL"
    return {group_id for (group_id,) in runner.run(statement, list(group_ids))} if group_ids else set()
