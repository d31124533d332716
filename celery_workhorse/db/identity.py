"""Deciding whether two connections reach the same database. URLs cannot tell: one server has many."""

import contextlib
import weakref
from typing import NamedTuple

from celery_workhorse.db import outages
from celery_workhorse.db.connection import Runner
from celery_workhorse.db.database import Database

# The start time tells servers apart where the system identifier does not: a standby and a restored
# copy share that. Nothing here can fail, so it is safe inside a caller's transaction.
# The time is text, because a float that psycopg2 reads depends on the session's extra_float_digits.
_IDENTIFY = "SELECT extract(epoch FROM pg_postmaster_start_time())::text, current_database()::text"


class Identity(NamedTuple):
    server_started_at: str
    name: str


_identities: weakref.WeakKeyDictionary[Database, Identity] = weakref.WeakKeyDictionary()


def identify(runner: Runner, *, again: bool = False) -> Identity:
    if not isinstance(runner, Database):
        return Identity._make(runner.run(_IDENTIFY)[0])
    if again or runner not in _identities:
        # Outside the pool, whose first connection would install the schema.
        with contextlib.closing(
            outages.wait_if_in_task(lambda: runner.connect(check_schema=False))
        ) as connection:
            _identities[runner] = identify(connection)
    return _identities[runner]


def is_same_database(database: Database, other: Runner) -> bool:
    """Whether one transaction can write what both would. For a pool, the schema must be the same too."""
    if other is database:
        return True
    if isinstance(other, Database):
        if database.options.schema != other.options.schema:
            return False
        if database.parameters == other.parameters:
            return True
    first, second = identify(database), identify(other)
    if first == second or first.name != second.name:
        return first == second
    # One of the answers may be from before a restart of the server.
    return identify(database, again=True) == identify(other, again=True)
