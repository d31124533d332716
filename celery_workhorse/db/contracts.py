"""Stored contracts: reading and syncing them, pinning a version, and forgetting one."""

import contextlib
import dataclasses
import itertools
import json
import sys
from collections.abc import Iterator, Sequence

from celery_workhorse.contracts import stored_contract
from celery_workhorse.contracts.errors import VersionName, WorkhorseError
from celery_workhorse.contracts.sensitive import Sensitive
from celery_workhorse.contracts.stored_contract import Policy
from celery_workhorse.db import audit
from celery_workhorse.db.connection import Connection, Row, Runner
from celery_workhorse.db.database import Database

# Counting the tasks of a version reads the whole backlog.
_COUNT_SECONDS = 300

_READ = """
SELECT p.task, p.deployed, p.pinned, p.sensitive::text, p.revision, v.version, v.document::text
FROM workhorse.contract_policy p JOIN workhorse.contract_version v USING (task)
{} ORDER BY p.task, array_position(p.versions, v.version)
"""

_WRITE_POLICY = """
INSERT INTO workhorse.contract_policy AS p (task, versions, deployed, pinned, sensitive)
VALUES ($1, $2, $3, $4, $5)
ON CONFLICT (task) DO UPDATE SET versions = $2, deployed = $3, pinned = $4, sensitive = $5,
    revision = p.revision + 1
RETURNING revision
"""

_WRITE_DOCUMENT = """
INSERT INTO workhorse.contract_version (task, version, document) VALUES ($1, $2, $3)
ON CONFLICT (task, version) DO UPDATE SET document = $3
"""

# A message without a version counts as the first, unless the code says otherwise.
_CARRIERS = """
SELECT count(*) FROM workhorse.{}
WHERE task = $1 AND (contract_version = $2 OR contract_version IS NULL AND $3)
"""


# A stored failure names the module of its error, and those of formats 1 and 2 have this name for it.
sys.modules["celery_workhorse.store.contracts"] = sys.modules[__name__]


class PolicyError(WorkhorseError):
    """An operator's change to a stored contract was refused."""


def read(runner: Runner, task: str) -> Policy | None:
    rows = runner.run(_READ.format("WHERE p.task = $1"), task)
    return _policy(rows) if rows else None


def read_all(runner: Runner) -> list[Policy]:
    rows = runner.run(_READ.format(""))
    return [_policy(list(group)) for _, group in itertools.groupby(rows, key=lambda row: row[0])]


def _policy(rows: list[Row]) -> Policy:
    task, deployed, pinned, sensitive, revision = rows[0][:5]
    return Policy(
        task,
        {_name(version): stored_contract.from_stored(document) for *_, version, document in rows},
        _name(deployed),
        Sensitive.from_json(json.loads(sensitive)),
        None if pinned is None else _name(pinned),
        revision,
    )


def _name(text: str) -> VersionName:
    return int(text) if text.isdecimal() else text


def sync(database: Database, declared: Policy, *, actor: str | None = None) -> Policy:
    """Store what the code declares. Only a sync that names its ``actor`` may move the policy backwards."""
    may_go_back = actor is not None
    stored = read(database, declared.task)
    if stored is not None and stored_contract.synced(stored, declared, may_go_back=may_go_back) == stored:
        return stored
    with _editing(database, declared.task) as (connection, stored):
        wanted = stored_contract.synced(stored, declared, may_go_back=may_go_back)
        if wanted == stored:
            return wanted
        if actor is not None:
            before = stored and stored.deployed
            audit.record(connection, actor, "sync", declared.task, deployed=wanted.deployed, before=before)
        return _write(connection, stored, wanted)


def store_previous_names(runner: Runner, task: str, names: Sequence[str]) -> None:
    if any(previous_names(runner).get(name) != task for name in names):
        runner.run(
            "INSERT INTO workhorse.previous_name SELECT unnest($2::text[]), $1 "
            "ON CONFLICT (name) DO UPDATE SET task = excluded.task",
            task,
            list(names),
        )


def previous_names(runner: Runner) -> dict[str, str]:
    """The task that each earlier name stands for."""
    return {row[0]: row[1] for row in runner.run("SELECT name, task FROM workhorse.previous_name")}


def pin(
    database: Database, task: str, version: VersionName | None, actor: str, revision: int | None = None
) -> Policy:
    """None lifts the pin. ``revision`` is that of the policy which the operator was looking at."""
    with _editing(database, task) as (connection, found):
        stored = _require(found, task, version)
        if stored.pinned == version:
            return stored
        if revision not in (None, stored.revision):
            now = "is not pinned" if stored.pinned is None else f"is pinned to version {stored.pinned}"
            raise PolicyError(
                f"The contract of {task} has changed since you looked, so nothing was done. It {now}."
            )
        action = "unpin" if version is None else "pin"
        audit.record(connection, actor, action, task, version=version, before=stored.pinned)
        return _write(connection, stored, dataclasses.replace(stored, pinned=version))


def forget(database: Database, task: str, version: VersionName, actor: str) -> None:
    with _editing(database, task) as (connection, found), connection.allowing(_COUNT_SECONDS):
        stored = _require(found, task, version)
        if stored.pinned == version:
            raise PolicyError(f"Version {version} of {task} is pinned. Run `contracts unpin {task}` first.")
        is_first = version == next(iter(stored.documents))
        queued, dead = (
            connection.run(_CARRIERS.format(table), task, str(version), is_first)[0][0]
            for table in ("message", "dead_letter")
        )
        if queued or dead:
            raise PolicyError(
                f"Version {version} of {task} is still carried by {queued} queued tasks and {dead} dead "
                "letters. Let them run, or cancel and discard them, first."
            )
        audit.record(connection, actor, "forget", task, version=version, document=stored.documents[version])
        connection.run(
            "DELETE FROM workhorse.contract_version WHERE task = $1 AND version = $2", task, str(version)
        )
        kept = {name: document for name, document in stored.documents.items() if name != version}
        if not kept:
            connection.run("DELETE FROM workhorse.contract_policy WHERE task = $1", task)
            return
        deployed = stored.deployed
        if deployed == version:
            deployed = list(kept)[max(0, list(stored.documents).index(version) - 1)]
        _write(connection, stored, dataclasses.replace(stored, documents=kept, deployed=deployed))


@contextlib.contextmanager
def _editing(database: Database, task: str) -> Iterator[tuple[Connection, Policy | None]]:
    with database.transaction() as connection:
        # An advisory lock, because the first sync has no row to lock.
        connection.run("SELECT pg_advisory_xact_lock(hashtextextended('workhorse.contract ' || $1, 0))", task)
        yield connection, read(connection, task)


def _require(stored: Policy | None, task: str, version: VersionName | None) -> Policy:
    if stored is None:
        raise PolicyError(f"No contract is stored for {task}. Check the name with `contracts list`.")
    if version is not None and version not in stored.documents:
        raise PolicyError(f"{task} has no stored version {version}; it has {list(stored.documents)}.")
    return stored


def _write(connection: Connection, stored: Policy | None, wanted: Policy) -> Policy:
    for name, document in wanted.documents.items():
        if stored is None or stored.documents.get(name) != document:
            connection.run(_WRITE_DOCUMENT, wanted.task, str(name), stored_contract.to_stored(document))
    ((revision,),) = connection.run(
        _WRITE_POLICY,
        wanted.task,
        [str(name) for name in wanted.documents],
        str(wanted.deployed),
        None if wanted.pinned is None else str(wanted.pinned),
        json.dumps(wanted.sensitive.to_json()),
    )
    return dataclasses.replace(wanted, revision=revision)
