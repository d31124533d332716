"""The dead letters that hold a key of an ``Ordered`` limit. Nothing here returns a key."""

from datetime import datetime
from typing import NamedTuple

from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.holding import sql

_MOST_LISTED = 10


class HeldKey(NamedTuple):
    # The dead letter's.
    id: str
    task: str
    died_at: datetime
    later_calls: int


class HeldKeys(NamedTuple):
    oldest: list[HeldKey]
    total: int


def held_keys(admin: Admin) -> HeldKeys:
    total = sum(by_task(admin).values())
    return HeldKeys(
        [HeldKey._make(row) for row in sql.held_keys(admin.database, _MOST_LISTED if total else 0)], total
    )


def by_task(admin: Admin) -> dict[str, int]:
    return sql.held_by_task(admin.database)
