"""The dead letters that hold a key of an ``Ordered`` limit. Nothing here returns a key."""

from datetime import datetime
from typing import NamedTuple

from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.holding import sql
from celery_workhorse.operations.selections import Selection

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


def effect_of_discard(admin: Admin, selection: Selection) -> str | None:
    """None if none of these dead letters holds a key."""
    if not (holders := sql.holders_among(admin.database, selection.rows.between(0, selection.through))):
        return None
    subject = "It" if selection.total == 1 else "One of them" if holders == 1 else f"{holders:,} of them"
    if holders == 1:
        return f"{subject} holds an Ordered key. After a discard, that key's later calls go on without it."
    return f"{subject} hold Ordered keys. After a discard, those keys' later calls go on without them."


def by_task(admin: Admin) -> dict[str, int]:
    return sql.held_by_task(admin.database)
