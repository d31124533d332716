"""Housekeeping of the totals: adds minutes up to longer periods, and removes what is no longer read."""

from celery_workhorse.db.connection import Connection
from celery_workhorse.db.database import Database

# As workhorse.histogram_bounds() has them. One more bucket holds all that is longer.
BOUNDS = (
    0.001,
    0.005,
    0.01,
    0.025,
    0.05,
    0.075,
    0.1,
    0.25,
    0.5,
    0.75,
    1,
    2.5,
    5,
    7.5,
    10,
    30,
    60,
    300,
    900,
    3600,
)

# As workhorse.rollup_lengths() has them, in seconds.
LENGTHS = (600, 3600, 86400)

# As long as workhorse.prune_history keeps the minutes.
KEPT_DAYS = 30

_BUCKETS = range(1, len(BOUNDS) + 2)

# What is added up in a row of totals. An element at a time is twenty times as fast as sum_histograms.
SUMS = ", ".join(
    [
        "sum(attempts)::bigint, sum(run_seconds), sum(wait_seconds)",
        *(
            f"ARRAY[{', '.join(f'coalesce(sum({column}[{n}]), 0)' for n in _BUCKETS)}]::bigint[]"
            for column in ("run_histogram", "wait_histogram")
        ),
        *(
            f"workhorse.add_bins(string_agg(array_to_string({column}, ','), ','))"
            for column in ("run_bins", "wait_bins")
        ),
    ]
)

MINUTES = """(
    SELECT minute AS start, minute AS last_minute, task, contract_version, queue, outcome, attempts,
        run_seconds, wait_seconds, run_histogram, wait_histogram, run_bins, wait_bins
    FROM workhorse.attempt_total)"""

# A backlog of totals is worked off in steps that each read about two hours' worth of minutes.
_PERIODS_AT_ONCE = 12

# Counting holds the same lock, so it sees every period that it must add a late attempt to.
_LOCK = """
SELECT pg_try_advisory_xact_lock(hashtextextended('workhorse.count_attempts', 0)),
    set_config('synchronous_commit', 'off', true), set_config('jit', 'off', true)
"""

_ROLL_UP = f"""
WITH next AS (
    SELECT date_bin($1::integer * interval '1 s', start, '2000-01-01Z') AS since FROM {{source}} source
    WHERE start >= (SELECT coalesce(workhorse.rolled_up_until($1), '-infinity')) ORDER BY start LIMIT 1
)
INSERT INTO workhorse.attempt_rollup
SELECT $1, date_bin($1 * interval '1 s', start, '2000-01-01Z'), max(last_minute),
    task, contract_version, queue, outcome, {SUMS}
FROM {{source}} source
WHERE start >= (SELECT since FROM next) AND start < (
    SELECT least(since + $1 * interval '{_PERIODS_AT_ONCE} s',
        date_bin($1 * interval '1 s', {{complete_until}}, '2000-01-01Z'))
    FROM next)
GROUP BY 2, task, contract_version, queue, outcome
RETURNING 1
"""

# Two days later than the minutes, so that a day is gone only when nothing could fill it again.
_PRUNE_ROLLUPS = f"""
DELETE FROM workhorse.attempt_rollup WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM workhorse.attempt_rollup
    WHERE seconds = ANY (workhorse.rollup_lengths()) AND start < now() - interval '{KEPT_DAYS + 2} days'
    LIMIT 10000))
"""

# All of a host's counters or none, so that no sum over them falls. Containers bring a new name at each start.
_PRUNE_COUNTERS = """
DELETE FROM workhorse.attempt_counter WHERE hostname = ANY (ARRAY(
    SELECT hostname FROM workhorse.attempt_counter WHERE hostname <> ''
    GROUP BY hostname HAVING max(last_finished_at) < now() - interval '7 days'
    EXCEPT
    SELECT workhorse.host_of(hostname) FROM workhorse.retention WHERE seen_at > now() - interval '1 day'))
"""


def periods_of(length: int) -> str:
    """The rows of one length of period, with the columns of ``MINUTES``."""
    return f"""(
    SELECT start, last_minute, task, contract_version, queue, outcome, attempts,
        run_seconds, wait_seconds, run_histogram, wait_histogram, run_bins, wait_bins
    FROM workhorse.attempt_rollup WHERE seconds = {length:d})"""


def tidy(database: Database) -> bool:
    """One step. Returns True if there may be more to do."""
    with database.transaction() as connection:
        if not connection.run(_LOCK)[0][0]:
            return False
        if _roll_up(connection):
            return True
        connection.run(_PRUNE_ROLLUPS)
        connection.run(_PRUNE_COUNTERS)
    return False


def _roll_up(connection: Connection) -> bool:
    # Few attempts are counted later than this, and each of those costs a row.
    source, complete_until = MINUTES, "now() - interval '5 minutes'"
    added = False
    for length in LENGTHS:
        added |= bool(connection.run(_ROLL_UP.format(source=source, complete_until=complete_until), length))
        source, complete_until = (
            periods_of(length),
            f"coalesce(workhorse.rolled_up_until({length}), '-infinity')",
        )
    return added
