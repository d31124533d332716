"""Reading the audit."""

from datetime import datetime
from typing import Any, NamedTuple

from celery_workhorse.db.database import Database
from celery_workhorse.operations.statements import Where, read

# As the index audit_tasks is defined.
_NAMING = """
SELECT id, at, actor, action, subject, detail FROM workhorse.audit
WHERE starts_with(detail::text, '{"ids":') AND detail::jsonb -> 'ids' @> jsonb_build_array($1::text)
ORDER BY id + 0 DESC LIMIT $2
"""


class Action(NamedTuple):
    at: datetime
    actor: str
    action: str
    subject: str


class Entry(NamedTuple):
    id: int
    at: datetime
    actor: str
    action: str
    subject: str
    detail: dict[str, Any]


def latest(database: Database, limit: int) -> list[Action]:
    statement = "SELECT at, actor, action, subject FROM workhorse.audit ORDER BY id DESC LIMIT $1"
    return [Action._make(row) for row in read(database, statement, limit)]


def entries(database: Database, start: int | None, limit: int, *, older: bool) -> list[Entry]:
    """Those next to the id ``start``, the nearest first."""
    where = Where().add("id < ?" if older else "id > ?", start)
    statement = (
        f"SELECT {', '.join(Entry._fields)} FROM workhorse.audit WHERE {where} "
        f"ORDER BY id {'DESC' if older else 'ASC'} LIMIT {where.param(limit)}"
    )
    return [Entry._make(row) for row in read(database, statement, *where.params)]


def entry(database: Database, entry_id: int) -> Entry | None:
    rows = read(database, f"SELECT {', '.join(Entry._fields)} FROM workhorse.audit WHERE id = $1", entry_id)
    return Entry._make(rows[0]) if rows else None


def naming(database: Database, task_id: str, limit: int) -> list[Entry]:
    """The latest entries that have this task among their ids, oldest first."""
    return [Entry._make(row) for row in reversed(read(database, _NAMING, task_id, limit))]


def count(database: Database) -> int:
    return int(read(database, "SELECT count(*) FROM workhorse.audit")[0][0])
