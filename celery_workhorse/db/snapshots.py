"""What holds an old snapshot, and so keeps vacuum from removing the rows of tasks that have ended."""

import logging
import time
from typing import NamedTuple

from celery_workhorse.db.connection import Runner

logger = logging.getLogger(__name__)

# Each task leaves dead rows behind, which stay until vacuum may remove them.
# That is felt from any of these pairs of transactions and seconds. One transaction can end a hundred tasks.
_BLOCKED_FROM = ((10_000, 0), (1000, 30), (0, 300))

_REPEAT_SECONDS = 600

# Never the session's query: its text can quote a value. A snapshot holds back only its own
# database, or all of them if it is a standby's; a transaction that has written holds back all.
_HOLDERS = """
SELECT CASE WHEN pid IN (SELECT pid FROM pg_stat_replication) THEN 'standby' ELSE 'session' END,
    pid::text,
    concat_ws(', ', 'role ' || usename, 'database ' || datname,
        'application ' || nullif(application_name, '')),
    greatest(age(backend_xid), age(backend_xmin)), date_part('epoch', now() - xact_start)
FROM pg_stat_activity
WHERE pid <> pg_backend_pid() AND backend_type IS DISTINCT FROM 'autovacuum worker'
  AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
  AND (backend_xid IS NOT NULL OR backend_xmin IS NOT NULL AND (datname <> current_database()) IS NOT TRUE)
UNION ALL
SELECT 'prepared', gid, 'database ' || database, age(transaction), date_part('epoch', now() - prepared)
FROM pg_prepared_xacts
UNION ALL
-- A standby that uses a slot reports its snapshots there, and not in its process.
SELECT CASE WHEN active THEN 'standby' ELSE 'slot' END, coalesce(active_pid::text, slot_name),
    CASE WHEN active THEN 'slot ' || slot_name ELSE slot_type END, age(xmin), NULL
FROM pg_replication_slots WHERE xmin IS NOT NULL
ORDER BY 4 DESC
"""

_WORDS = {
    "session": ("The transaction of process {}", "End it: SELECT pg_terminate_backend({});"),
    "standby": (
        "A query on the standby served by process {}",
        "End it there, or turn hot_standby_feedback off.",
    ),
    "prepared": (
        "The prepared transaction {!r}",
        "In that database, end it with COMMIT PREPARED or ROLLBACK PREPARED.",
    ),
    "slot": (
        "The replication slot {!r}",
        "Bring its standby back, or drop it with pg_drop_replication_slot.",
    ),
}


class Holder(NamedTuple):
    # session, standby, prepared or slot.
    kind: str
    name: str
    description: str
    transactions: int
    # None where this role may not see it.
    seconds: float | None

    @property
    def is_blocker(self) -> bool:
        age = self.seconds or 0
        return any(self.transactions >= count and age >= seconds for count, seconds in _BLOCKED_FROM)

    @property
    def trouble(self) -> str:
        since = "" if self.seconds is None else f" and {self.seconds:,.0f} seconds"
        return (
            f"{_WORDS[self.kind][0].format(self.name)} ({self.description}) has blocked vacuum for "
            f"{self.transactions:,} transaction{'s' * (self.transactions != 1)}{since}. "
            "The queue's tables grow and slow down until it ends."
        )

    @property
    def cure(self) -> str:
        return _WORDS[self.kind][1].format(self.name)


def holders(runner: Runner) -> list[Holder]:
    """The oldest first."""
    return [Holder._make(row) for row in runner.run(_HOLDERS)]


def blockers(runner: Runner) -> list[Holder]:
    """The first few of those that are old enough to matter."""
    return [one for one in holders(runner) if one.is_blocker][:10]


class BlockerWarning:
    """A housekeeping job that names the oldest blocker in the worker's log."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._quiet_until = 0.0

    def __call__(self) -> None:
        if time.monotonic() >= self._quiet_until and (found := blockers(self._runner)):
            logger.warning("%s %s", found[0].trouble, found[0].cure)
            self._quiet_until = time.monotonic() + _REPEAT_SECONDS
