"""Small batches of clean-up. Each returns True when there is more to do."""

from celery_workhorse.store.database import Database

# Deleting this many rows holds their locks for a few milliseconds.
BATCH = 1000


def tidy_broker(database: Database, dead_letter_days: float | None) -> bool:
    return bool(database.run("SELECT workhorse.tidy_broker($1, $2)", dead_letter_days, BATCH)[0][0])


def tidy_results(database: Database) -> bool:
    return bool(database.run("SELECT workhorse.tidy_results($1)", BATCH)[0][0])
