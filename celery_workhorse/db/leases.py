"""The statements that take, renew and end a lease."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from celery_workhorse.db import sql_files
from celery_workhorse.db.connection import Runner
from celery_workhorse.db.needs import Need
from celery_workhorse.db.schema_scripts import RELEASE

_REGISTER = """
WITH noted AS (
    INSERT INTO workhorse.app_release (release) SELECT $11::text WHERE $11 IS NOT NULL ON CONFLICT DO NOTHING
)
INSERT INTO workhorse.consumer
    (id, hostname, pid, queues, tasks, lease_seconds, expires_at,
     needs_met, key_ids, package_version, function_revision, release)
VALUES ($1, $2, $3, $4, $5, $6, now() + $6::float8 * interval '1 s', $7, $8, $9, $10, $11)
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
) -> None:
    runner.run(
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


def renew(runner: Runner, holder: str, queues: Sequence[str], *, stopping: bool) -> Renewal:
    statement = "SELECT * FROM workhorse.renew($1, $2, $3)"
    ((held, consumers, others),) = runner.run(statement, holder, list(queues), stopping, prepare=True)
    return Renewal(held, consumers or {}, [SeenLease._make(other) for other in others or ()])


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
