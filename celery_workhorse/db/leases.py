"""The statements that take, renew and end a lease."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from celery_workhorse.db import sql_files
from celery_workhorse.db.connection import Runner
from celery_workhorse.db.needs import Need
from celery_workhorse.db.schema_scripts import RELEASE

# Changes when the server restarts or is replaced. After the crash of one process, only the second part does.
_SERVER_RUN = """concat_ws(' ', extract(epoch FROM pg_postmaster_start_time()),
    extract(epoch FROM pg_stat_get_bgwriter_stat_reset_time()))"""

_REGISTER = f"""
WITH noted AS (
    INSERT INTO workhorse.app_release (release) SELECT $11::text WHERE $11 IS NOT NULL ON CONFLICT DO NOTHING
)
INSERT INTO workhorse.consumer
    (id, hostname, pid, queues, tasks, lease_seconds, expires_at,
     needs_met, key_ids, package_version, function_revision, release)
VALUES ($1, $2, $3, $4, $5, $6, now() + $6::float8 * interval '1 s', $7, $8, $9, $10, $11)
RETURNING {_SERVER_RUN}
"""

_UNREGISTER = """
WITH ended AS (DELETE FROM workhorse.consumer WHERE id = $1),
    returned AS (DELETE FROM workhorse.lost_worker WHERE id = $1)
SELECT workhorse.release($1, '{}', true, false, false, $2)
"""

_KEY_IDS = """
SELECT DISTINCT ON (hostname, pid) hostname, key_ids FROM workhorse.consumer
WHERE expires_at > now() AND tasks IS NOT NULL ORDER BY hostname, pid
"""


class SeenLease(NamedTuple):
    """Another consumer's lease."""

    id: str
    # Changes each time that it is renewed.
    renewal: str
    seconds: float
    # By the server's clock.
    expires_in: float


class Renewal(NamedTuple):
    held: bool
    # How many live consumers each of the lease's queues has.
    consumers: Mapping[str, int]
    others: list[SeenLease]
    server_run: str


def register(
    runner: Runner,
    holder: str,
    hostname: str,
    queues: Sequence[str],
    tasks: Mapping[str, Any] | None,
    seconds: float,
    needs_met: Collection[Need] = (),
    key_ids: Sequence[str] = (),
    release: str | None = None,
) -> str:
    """Returns what tells this run of the server from any other."""
    rows = runner.run(
        _REGISTER,
        holder,
        hostname,
        os.getpid(),
        list(queues),
        None if tasks is None else json.dumps(tasks),
        seconds,
        ["\t".join([need.reason, *need.value]) for need in needs_met],
        list(key_ids),
        list(RELEASE),
        sql_files.revision(),
        release,
    )
    return str(rows[0][0])


def renew(runner: Runner, holder: str, queues: Sequence[str], *, stopping: bool) -> Renewal:
    statement = f"SELECT *, {_SERVER_RUN} FROM workhorse.renew($1, $2, $3)"
    ((held, consumers, others, run),) = runner.run(statement, holder, list(queues), stopping, prepare=True)
    return Renewal(held, consumers or {}, [SeenLease._make(other) for other in others or ()], run)


def exists(runner: Runner, holder: str) -> bool:
    return bool(runner.run("SELECT 1 FROM workhorse.consumer WHERE id = $1", holder))


def reap(runner: Runner, lease: SeenLease, *, wake: bool) -> None:
    runner.run("SELECT workhorse.reap($1, $2, $3)", lease.id, lease.renewal, wake)


def unregister(runner: Runner, holder: str, *, wake: bool) -> None:
    """End a lease and hand back whatever it still holds."""
    runner.run(_UNREGISTER, holder, wake)


def key_ids_by_worker(runner: Runner) -> list[tuple[str, list[str]]]:
    """For each live worker, with the key that it encrypts with first."""
    return [(hostname, key_ids) for hostname, key_ids in runner.run(_KEY_IDS)]
