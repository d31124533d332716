"""Reading the audit."""

from datetime import datetime
from typing import Any, NamedTuple

from celery_workhorse.db.database import Database
from celery_workhorse.operations.statements import Where, read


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


def count(database: Database) -> int:
    return int(read(database, "SELECT count(*) FROM workhorse.audit")[0][0])
