"""Which stored versions are still in use, and by what."""

import collections
import itertools
from typing import NamedTuple

from celery_workhorse.admin import message_calls
from celery_workhorse.admin.context import Admin
from celery_workhorse.admin.dead_letters import version_of
from celery_workhorse.admin.errors import NotFound
from celery_workhorse.admin.text import command
from celery_workhorse.contracts.errors import VersionName
from celery_workhorse.contracts.stored_contract import Policy
from celery_workhorse.message import NeedsAppError, UndecodableError
from celery_workhorse.store import contracts
from celery_workhorse.store.admin import queues, version_references

Counts = collections.Counter[tuple[str, VersionName | None]]


class VersionUsage(NamedTuple):
    """Tasks that were sent without a version count towards the first."""

    version: VersionName
    queued: int
    scheduled: int
    # Chain steps, chord bodies and callbacks that wait inside other messages and dead letters.
    embedded: int
    dead: int
    total: int
    workers: list[str]
    safe_to_retire: bool
    needed_because: str | None


class Contract(NamedTuple):
    task: str
    selected: VersionName
    deployed: VersionName
    pinned: VersionName | None
    versions: list[VersionUsage]


def policy_of(admin: Admin, task: str) -> Policy:
    policy = contracts.read(admin.database, task)
    if policy is None:
        raise NotFound(f"No contract is stored for {task}. {command('contracts', 'list')} names them all.")
    return policy


def listing(admin: Admin, task: str | None = None) -> list[Contract]:
    policies = contracts.read_all(admin.database) if task is None else [policy_of(admin, task)]
    if not policies:
        return []
    counts: dict[str, Counts] = {kind: collections.Counter() for kind in ("queued", "scheduled", "dead")}
    for row in version_references.tally(admin.database, dead=True):
        for kind, counter in counts.items():
            counter[row.task, version_of(row.version)] += getattr(row, kind)
    counts["embedded"], complete = embedded(admin)
    workers = queues.workers(admin.database)
    return [_contract(policy, counts, workers, complete) for policy in policies]


def embedded(admin: Admin) -> tuple[Counts, bool]:
    """The messages that hold a signature of each version, and whether all that might could be decoded."""
    counts: Counts = collections.Counter()
    complete = True
    for table in version_references.TABLES:
        for row in itertools.chain.from_iterable(version_references.scan(admin.database, table, ())):
            try:
                inside = message_calls.embedded(message_calls.decode_message(row, None))
            except UndecodableError as error:
                # A damaged one will never send what it holds; a pickled one may.
                complete &= not isinstance(error, NeedsAppError)
            else:
                counts.update(
                    {(one.call.contract_headers.task, one.call.contract_headers.version) for one in inside}
                )
    return counts, complete


def count_of_version(counts: Counts, policy: Policy, name: VersionName) -> int:
    unversioned = counts[policy.task, None] if name == next(iter(policy.documents)) else 0
    return counts[policy.task, name] + unversioned


def _contract(
    policy: Policy, counts: dict[str, Counts], workers: list[queues.Worker], complete: bool
) -> Contract:
    task = policy.task
    known = {worker.hostname: versions for worker in workers if (versions := worker.tasks.get(task))}
    uses: list[VersionUsage] = []
    for name in policy.documents:
        own = {kind: count_of_version(count, policy, name) for kind, count in counts.items()}
        total = sum(own.values())
        reasons = {
            "it is pinned": name == policy.pinned,
            "it is the deployed version": name == policy.deployed,
            "tasks carry it": total > own["dead"],
            "dead letters carry it": total,
            "it is the last version of a live worker": any(
                versions[-1] == name for versions in known.values()
            ),
            "older tasks migrate through it": any(use.total for use in uses) and _precedes(policy, name),
            "not every message could be searched for it; `contracts check` reads them all": not complete,
        }
        reason = next((reason for reason, holds in reasons.items() if holds), None)
        able = [hostname for hostname, versions in known.items() if name in versions]
        uses.append(
            VersionUsage(
                name, **own, total=total, workers=able, safe_to_retire=not reason, needed_because=reason
            )
        )
    return Contract(task, policy.selected, policy.deployed, policy.pinned, uses)


def _precedes(policy: Policy, name: VersionName) -> bool:
    order = list(policy.documents)
    return order.index(name) < order.index(policy.deployed)
