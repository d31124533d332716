"""Which stored versions are still in use, and by what."""

import collections
import itertools
from datetime import datetime
from typing import Any, NamedTuple

from celery_workhorse.beat import stored_calls, stored_rows
from celery_workhorse.contracts.errors import VersionName
from celery_workhorse.contracts.headers import version_name
from celery_workhorse.contracts.stored_contract import Policy
from celery_workhorse.db import contracts
from celery_workhorse.message import NeedsAppError, UndecodableError
from celery_workhorse.operations import message_calls, statements
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.dead_letters.dead_letters import version_of
from celery_workhorse.operations.errors import NextStep, NotFound
from celery_workhorse.operations.queues import sql
from celery_workhorse.operations.stats import totals_sql
from celery_workhorse.operations.text import moment
from celery_workhorse.operations.versions import version_references

# A producer that has sent a version within this time is taken to be still running.
_QUIET_SECONDS = 24 * 3600

_ONLY_SAMPLED = "only a sample of the backlog was read"

Counts = collections.Counter[tuple[str, VersionName | None]]


class VersionUsage(NamedTuple):
    """Tasks that were sent without a version count towards the first."""

    version: VersionName
    queued: int
    scheduled: int
    # Chain steps, chord bodies and callbacks that wait inside other messages and dead letters.
    embedded: int
    dead: int
    # The stored schedules of beat.
    schedules: int
    total: int
    workers: list[str]
    safe_to_retire: bool
    needed_because: str | None
    # None if that was more than a day ago.
    last_enqueued_at: datetime | None


class Contract(NamedTuple):
    task: str
    selected: VersionName
    deployed: VersionName
    pinned: VersionName | None
    versions: list[VersionUsage]
    # False if the counts are estimated from a sample. No version is then called safe to retire.
    exact: bool


def policy_of(admin: Admin, task: str) -> Policy:
    policy = contracts.read(admin.database, task)
    if policy is None:
        raise NotFound(f"No contract is stored for {task}.", next_steps=[NextStep("list_contracts")])
    return policy


def listing(admin: Admin, task: str | None = None, *, exact: bool = False) -> list[Contract]:
    policies = contracts.read_all(admin.database) if task is None else [policy_of(admin, task)]
    if not policies:
        return []
    evidence = Evidence(admin, exact=exact)
    return [
        Contract(
            policy.task,
            policy.selected,
            policy.deployed,
            policy.pinned,
            [evidence.usage(policy, name) for name in policy.documents],
            evidence.is_exact,
        )
        for policy in policies
    ]


class Evidence:
    """What the database says about the use of each version, read once.

    Without ``exact``, only a sample of a large backlog is read.
    """

    def __init__(self, admin: Admin, *, exact: bool) -> None:
        database = admin.database
        samples = {} if exact else version_references.choose_samples(database)
        self.is_exact = not any(samples.values())
        self._counts: dict[str, Counts] = {
            kind: collections.Counter() for kind in ("queued", "scheduled", "dead")
        }
        # In the order in which a task moves on, so that one which does so meanwhile is seen in the next.
        self._counts["embedded"], self._originals, self._is_complete = _inside_messages(admin, samples)
        self._counts["schedules"] = collections.Counter()
        with statements.transaction(database) as connection:
            for key, count in stored_rows.count_by_version(connection).items():
                task, version, is_original = stored_calls.read_version_key(key)
                (self._originals if is_original else self._counts["schedules"])[task, version] += count
        self._waiting_in: dict[tuple[str, VersionName | None], set[str]] = collections.defaultdict(set)
        for row in version_references.tally(database, dead=True, samples=samples):
            if row.queue is not None:
                self._waiting_in[row.task, version_of(row.version)].add(row.queue)
            for kind in ("queued", "scheduled", "dead"):
                self._counts[kind][row.task, version_of(row.version)] += getattr(row, kind)
        span = _last_day(admin)
        self._enqueued = _last_enqueued(admin, samples, span)
        self._used_queues: dict[str, set[str]] = collections.defaultdict(set)
        for task, queue in totals_sql.by_key(database, span, {}, ("task", "queue")):
            self._used_queues[task].add(queue)
        for (task, _), queues in self._waiting_in.items():
            self._used_queues[task] |= queues
        self._app = admin.app
        self._workers = sql.workers(database)
        self._renamed = contracts.previous_names(database)

    def usage(self, policy: Policy, name: VersionName) -> VersionUsage:
        own = self._carriers(policy, name)
        reasons = self.reasons(policy, name)
        return VersionUsage(
            name,
            **own,
            total=sum(own.values()),
            workers=self._able_workers(policy, name),
            safe_to_retire=not reasons,
            needed_because=next(iter(reasons), None),
            last_enqueued_at=self._last_enqueued(policy, name),
        )

    def reasons(self, policy: Policy, name: VersionName) -> list[str]:
        """All that keeps the version from being retired."""
        reasons = [
            *(["it is pinned"] if name == policy.pinned else []),
            *(["it is the deployed version"] if name == policy.deployed else []),
            *self.stored_reasons(policy, name),
            *self.live_reasons(policy, name),
        ]
        return reasons if reasons or self.is_exact else [_ONLY_SAMPLED]

    def stored_reasons(self, policy: Policy, name: VersionName) -> list[str]:
        own = self._carriers(policy, name)
        reasons = {
            "tasks carry it": own["queued"] + own["scheduled"],
            "a chain step, chord body or callback carries it": own["embedded"],
            "dead letters carry it": own["dead"],
            "stored schedules carry it, until the app sets them again": own["schedules"],
            # A worker would run such a payload under whatever the version is redefined as.
            "a downgraded call keeps its payload in it": any(
                self._originals[task, name] for task in self.names(policy)
            ),
            "older tasks migrate through it": any(
                any(self._carriers(policy, older).values()) for older in _migrating_through(policy, name)
            ),
            "a pickled message may carry it; only `contracts check` reads those": not self._is_complete,
        }
        return [reason for reason, holds in reasons.items() if holds]

    def live_reasons(self, policy: Policy, name: VersionName) -> list[str]:
        """Signs that more calls of the version may yet come."""
        reasons = []
        # One for each lease: during a deploy, an old and a new worker may have the same name.
        for worker in self._workers:
            if any((worker.tasks.get(task) or [])[-1:] == [name] for task in self.names(policy)):
                reasons.append(
                    f"it is the last version of a live worker, {worker.hostname} (pid {worker.pid})"
                )
        for version in (name, *_migrating_through(policy, name)):
            if at := self._last_enqueued(policy, version):
                subject = "it" if version == name else f"version {version}, which migrates through it,"
                reasons.append(f"{subject} was enqueued within the last day, at about {moment(at)}")
        return reasons

    def names(self, policy: Policy) -> list[str]:
        """The task's own and its previous ones."""
        return [policy.task, *(name for name, task in self._renamed.items() if task == policy.task)]

    def _able_workers(self, policy: Policy, name: VersionName) -> list[str]:
        """Those that have the version and consume a queue of the task, if anything tells its queues."""
        queues = (
            {queue for key in self._keys(policy, name) for queue in self._waiting_in.get(key, ())}
            or {queue for task in self.names(policy) for queue in self._used_queues.get(task, ())}
            or _routed_to(self._app, policy.task)
        )
        return [
            worker.hostname
            for worker in self._workers
            if name in (worker.tasks.get(policy.task) or ()) and (not queues or queues & set(worker.queues))
        ]

    def _keys(self, policy: Policy, name: VersionName) -> list[tuple[str, VersionName | None]]:
        versions = [name, None] if name == next(iter(policy.documents)) else [name]
        return list(itertools.product(self.names(policy), versions))

    def _carriers(self, policy: Policy, name: VersionName) -> dict[str, int]:
        keys = self._keys(policy, name)
        return {kind: sum(counts[key] for key in keys) for kind, counts in self._counts.items()}

    def _last_enqueued(self, policy: Policy, name: VersionName) -> datetime | None:
        return max(
            (self._enqueued[key] for key in self._keys(policy, name) if key in self._enqueued), default=None
        )


def _routed_to(app: Any, name: str) -> set[str]:
    """Empty if this process lacks the task, or if its route depends on the call's arguments."""
    try:
        queue = getattr(app.tasks[name], "queue", None)
        return {app.amqp.router.route({"queue": queue} if queue else {}, name)["queue"].name}
    except Exception:
        return set()


def _last_day(admin: Admin) -> totals_sql.Span:
    next_minute = (int(totals_sql.now(admin.database)) // 60 + 1) * 60
    return totals_sql.Span(next_minute - _QUIET_SECONDS, next_minute + 60)


def _last_enqueued(
    admin: Admin, samples: version_references.Samples, span: totals_sql.Span
) -> dict[tuple[str, VersionName | None], datetime]:
    stored = version_references.last_enqueued(admin.database, _QUIET_SECONDS, samples)
    # The totals have the minute in which a task ended. That is no earlier than it was enqueued.
    ended = totals_sql.last_ended(admin.database, span)
    latest_last = sorted([*stored.items(), *ended.items()], key=lambda item: item[1])
    return {(task, version_of(version)): at for (task, version), at in latest_last}


def _inside_messages(admin: Admin, samples: version_references.Samples) -> tuple[Counts, Counts, bool]:
    """For each version, the messages that hold a signature of it, and the calls that were downgraded from it.

    Also whether all the messages that might hold either could be decoded.
    """
    counts: dict[tuple[str, VersionName | None], float] = collections.defaultdict(float)
    originals: Counts = collections.Counter()
    complete = True
    for table in version_references.TABLES:
        for row, weight in version_references.embedding(admin.database, table, samples):
            try:
                message = message_calls.decode_message(row, None)
                inside = message_calls.embedded(message)
            except UndecodableError as error:
                # A damaged one will never send what it holds; a pickled one may.
                complete &= not isinstance(error, NeedsAppError)
            else:
                headers = [one.call.contract_headers for one in inside]
                for key in {(one.task, one.version) for one in headers}:
                    counts[key] += weight
                originals.update(
                    (call.contract_headers.task, version_name(call.original.get("version")))
                    for call in (message.call, *(one.call for one in inside))
                    if isinstance(call.original, dict)
                )
    return collections.Counter({key: round(count) for key, count in counts.items()}), originals, complete


def _migrating_through(policy: Policy, name: VersionName) -> list[VersionName]:
    """The older versions that reach the deployed one by way of this one."""
    order = list(policy.documents)
    return order[: order.index(name)] if order.index(name) < order.index(policy.deployed) else []
