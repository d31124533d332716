"""Reading the audit."""

from datetime import datetime
from typing import NamedTuple

from celery_workhorse.store.admin.statements import read
from celery_workhorse.store.database import Database


class Action(NamedTuple):
    at: datetime
    actor: str
    action: str
    subject: str


def latest(database: Database, limit: int) -> list[Action]:
    statement = "SELECT at, actor, action, subject FROM workhorse.audit ORDER BY id DESC LIMIT $1"
    return [Action._make(row) for row in read(database, statement, limit)]
