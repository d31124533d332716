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

# As workhorse.stats_view has it.
KEPT_DAYS = 30

# As workhorse.kept_minutes has it. Older totals are kept only by the hour and the day.
MINUTES_KEPT_HOURS = 48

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
        run_seconds, wait_seconds, run_histogram, wait_histogram, run_bins, wait_bins, release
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
    task, contract_version, queue, outcome, {SUMS}, release
FROM {{source}} source
WHERE start >= (SELECT since FROM next) AND start < (
    SELECT least(since + $1 * interval '{_PERIODS_AT_ONCE} s',
        date_bin($1 * interval '1 s', {{complete_until}}, '2000-01-01Z'))
    FROM next)
GROUP BY 2, task, contract_version, queue, outcome, release
RETURNING 1
"""

# An hour after they were last read, for the sake of a reader that has begun. That also keeps the latest
# period of ten minutes, which workhorse.rolled_up_until needs.
_UNREAD = "(SELECT since - interval '1 hour' FROM workhorse.kept_minutes)"

# Two days after they were last read, so that a day is gone only when nothing could fill it again.
_EXPIRED = f"now() - interval '{KEPT_DAYS + 2} days'"

# As workhorse.prune_history has it, for a worker that has not been seen since.
_GONE = "now() - interval '3 hours'"

# Deleting this many rows takes some tens of milliseconds.
_BATCH = 10_000
_HOSTS_AT_ONCE = 50

_PRUNE_TOTALS = [
    f"""
WITH removed AS (
    DELETE FROM workhorse.{table} WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM workhorse.{table} WHERE {condition} ORDER BY {order} LIMIT {_BATCH}))
    RETURNING 1)
SELECT count(*) = {_BATCH} FROM removed
"""
    for table, order, condition in (
        ("attempt_total", "minute", f"minute < greatest({_UNREAD}, {_EXPIRED})"),
        ("attempt_rollup", "start", f"seconds = 600 AND start < greatest({_UNREAD}, {_EXPIRED})"),
        ("attempt_rollup", "seconds, start", f"seconds IN (3600, 86400) AND start < {_EXPIRED}"),
    )
]

# Containers bring a new name at each start, so this reads one row of each host that is still there.
# The metrics leave a host out after an hour. If it comes back later, Prometheus takes that for a restart.
# All of a host's counters go or none, so that no sum over them falls.
_PRUNE_COUNTERS = f"""
WITH RECURSIVE host AS (
    (SELECT hashtextextended(hostname, 0) AS hash, hostname FROM workhorse.attempt_counter ORDER BY 1 LIMIT 1)
    UNION ALL
    SELECT next.* FROM host, LATERAL (
        SELECT hashtextextended(hostname, 0), hostname FROM workhorse.attempt_counter
        WHERE hashtextextended(hostname, 0) > host.hash ORDER BY 1 LIMIT 1) next
), gone AS (
    SELECT hash FROM host
    WHERE hostname <> '' AND hostname NOT IN (
        SELECT workhorse.host_of(hostname) FROM workhorse.retention WHERE seen_at > {_GONE})
      AND NOT EXISTS (
        SELECT FROM workhorse.attempt_counter
        WHERE hashtextextended(hostname, 0) = host.hash AND last_finished_at > {_GONE} OFFSET 0)
    LIMIT {_HOSTS_AT_ONCE}
), removed AS (
    DELETE FROM workhorse.attempt_counter WHERE hashtextextended(hostname, 0) = ANY (ARRAY(TABLE gone))
)
SELECT count(*) = {_HOSTS_AT_ONCE} FROM gone
"""

_PRUNE_RELEASES = f"""
WITH live AS (
    UPDATE workhorse.app_release SET seen_at = now()
    WHERE seen_at < now() - interval '1 minute' AND release IN (SELECT release FROM workhorse.consumer)
    RETURNING release
)
DELETE FROM workhorse.app_release WHERE seen_at < {_EXPIRED} AND release NOT IN (TABLE live)
"""


def periods_of(length: int) -> str:
    """The rows of one length of period, with the columns of ``MINUTES``."""
    return f"""(
    SELECT start, last_minute, task, contract_version, queue, outcome, attempts,
        run_seconds, wait_seconds, run_histogram, wait_histogram, run_bins, wait_bins, release
    FROM workhorse.attempt_rollup WHERE seconds = {length:d})"""


def tidy(database: Database) -> bool:
    """One step. Returns True if there may be more to do."""
    with database.transaction() as connection:
        if not connection.run(_LOCK)[0][0]:
            return False
        if _roll_up(connection):
            return True
        # The statistics of these tables lag behind a backlog, and each statement has its index.
        connection.run("SET LOCAL enable_seqscan = off")
        connection.run(_PRUNE_RELEASES)
        unfinished = [connection.run(statement)[0][0] for statement in (*_PRUNE_TOTALS, _PRUNE_COUNTERS)]
    return any(unfinished)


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
