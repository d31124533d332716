"""Switches off one mechanism in this process, for the parts ``mechanisms`` and ``profile``."""

import math

import psycopg

from celery_workhorse.broker import claim_loop, destinations, index_cursor, polling
from celery_workhorse.db import claims
from celery_workhorse.db.connection import Connection
from celery_workhorse.db.sql_files import qualify
from celery_workhorse.worker.attempt import Attempt


def _run_on_a_cursor(connection, sql, *params, prepare=False, run=Connection.run):
    if not prepare:
        return run(connection, sql, *params)
    with psycopg.RawCursor(connection._owner) as cursor:
        cursor.execute(qualify(sql, connection.schema), params, prepare=True, binary=True)
        return cursor.fetchall() if cursor.description else []


def _start_without_disk(*args, start=claims.start, **options):
    return start(*args, **{**options, "durable": False})


_SWITCHES = {
    "index cursor": [
        (index_cursor.IndexCursor, "for_claim", lambda *_: (0, 0)),
        (index_cursor, "_SLOW_SECONDS", math.inf),
    ],
    "durable marks": [(claims, "start", _start_without_disk)],
    "linger": [(claim_loop, "_LINGER_SECONDS", 0)],
    "shared endings": [(Attempt, "_can_hand_over", lambda _: False)],
    "coalesced notifications": [(destinations, "_wake", lambda *_: "always")],
    "direct libpq": [(Connection, "run", _run_on_a_cursor)],
    "few answer at once": [(polling, "_PROMPT_CONSUMERS", math.inf)],
}


def switch_off(mechanism):
    for owner, name, value in _SWITCHES[mechanism]:
        assert hasattr(owner, name)
        setattr(owner, name, value)
