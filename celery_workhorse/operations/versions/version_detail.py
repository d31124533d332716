"""One version of a contract: what it changed, its steps, what is stuck on it, and what still needs it."""

from typing import Any, Literal, NamedTuple

from celery_workhorse.contracts.definition import unchanged
from celery_workhorse.contracts.errors import VersionName
from celery_workhorse.db import needs
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.queues import queues
from celery_workhorse.operations.queues.sql import Blocked
from celery_workhorse.operations.versions import contracts, version_usage
from celery_workhorse.operations.versions.changes import changes_between

Step = Literal["function", "unchanged", "none", "unknown"]

_MIGRATION = {
    "function": "A function migrates each payload of version {} to this one.",
    "unchanged": "Payloads of version {} are taken as they are.",
}

_DOWNGRADE = {
    "function": "A function downgrades each call to version {}, for a pin or a rollback.",
    "unchanged": "Calls are written as version {} as they are, for a pin or a rollback.",
    "none": "There is no downgrade, so a pin or a rollback to version {} works only for calls that fit it.",
    "unknown": "Only the code says whether calls can be downgraded to version {}. This process does not have "
    "it; start it with `-A APP` of a release that has this version.",
}


class VersionDetail(NamedTuple):
    task: str
    version: VersionName
    deployed: bool
    pinned: bool
    # These four are about the stored version before this one. The first version has None, and no changes.
    previous: VersionName | None
    changes: list[str]
    migration: Step | None
    downgrade: Step | None
    usage: version_usage.VersionUsage
    exact: bool
    # The messages that wait for a worker with this version.
    blocked: list[Blocked]
    # Every reason why it is not safe to retire.
    needed_because: list[str]

    def steps_in_words(self) -> list[str]:
        if self.migration is None or self.downgrade is None:
            return ["This is the first stored version, so nothing migrates to it."]
        return [
            _MIGRATION[self.migration].format(self.previous),
            _DOWNGRADE[self.downgrade].format(self.previous),
        ]


def show(admin: Admin, task: str, version: str, *, exact: bool = False) -> VersionDetail:
    policy = version_usage.policy_of(admin, task)
    name = contracts.stored_version(policy, version)
    order = list(policy.documents)
    previous = order[order.index(name) - 1] if order.index(name) else None
    document = policy.documents[name]
    changes: list[str] = []
    migration: Step | None = None
    downgrade: Step | None = None
    if previous is not None:
        changes = list(changes_between(policy.documents[previous], document))
        migration, downgrade = "function" if document["migrates"] else "unchanged", "unknown"
        declared = contracts.declared_under(admin, policy)
        if declared is not None and name in declared.versions:
            downgrade = _step(declared.versions[name].downgrade)
    evidence = version_usage.Evidence(admin, exact=exact)
    own_needs = {str(needs.task(one, name)) for one in evidence.names(policy)}
    return VersionDetail(
        task,
        name,
        name == policy.deployed,
        name == policy.pinned,
        previous,
        changes,
        migration,
        downgrade,
        evidence.usage(policy, name),
        evidence.is_exact,
        [one for one in queues.blocked(admin) if one.blocked_on in own_needs],
        evidence.reasons(policy, name),
    )


def _step(function: Any) -> Step:
    return "none" if function is None else "unchanged" if function is unchanged else "function"
