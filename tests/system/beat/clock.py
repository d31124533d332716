"""A database whose clock the test sets. Every beat's own clock is then wrong, by years."""

import json
from datetime import datetime, timedelta, timezone

from celery_workhorse.db.database import Database


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=timezone.utc)


class Clock:
    """Stands still until ``run`` is called. It hides PostgreSQL's function from later connections."""

    def __init__(self, site):
        self._site = site
        ((database,),) = site.query("SELECT current_database()")
        site.query(
            "CREATE TABLE public.clock AS SELECT now() AS time, now() AS set_at, 0 AS speed; "
            "CREATE FUNCTION public.clock_timestamp() RETURNS timestamptz "
            "RETURN (SELECT time + speed * (pg_catalog.clock_timestamp() - set_at) FROM public.clock); "
            f"ALTER DATABASE {database} SET search_path = public, pg_catalog; "
            f"ALTER DATABASE {database} SET timezone = 'America/Santiago'"
        )
        Database.at(site.url).check()
        self.set(utc("2031-01-06 12:00"))

    def set(self, now):
        self.now = now
        self._site.query("UPDATE public.clock SET time = %s, set_at = now()", now)

    def run(self):
        """From now on it runs on from each time that it is set to."""
        self._site.query("UPDATE public.clock SET speed = 1, set_at = now()")

    def advance(self, **amount):
        self.set(self.now + timedelta(**amount))


def sent(site):
    """The headers of the tasks that wait, oldest first."""
    rows = site.query("SELECT envelope FROM workhorse.message WHERE task IS NOT NULL ORDER BY id")
    return [json.loads(envelope)["headers"] for (envelope,) in rows]
