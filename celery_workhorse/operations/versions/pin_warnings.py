"""Whether a pin would make producers fail, because their calls cannot be written in that version."""

import itertools

from celery_workhorse.contracts import compatibility
from celery_workhorse.contracts.definition import unchanged
from celery_workhorse.contracts.errors import VersionName
from celery_workhorse.contracts.resolved_contract import Limits, ResolvedContract
from celery_workhorse.contracts.stored_contract import StoredContract
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.versions import contracts, version_usage


def warning(admin: Admin, task: str, version: str) -> str | None:
    policy = version_usage.policy_of(admin, task)
    target = contracts.stored_version(policy, version)
    declared = contracts.declared_under(admin, policy)
    if declared is not None and target not in declared.specs and declared.is_retired(target):
        return f"This code has retired version {target} of {task}, so with the pin it cannot send that task."
    contract = declared or StoredContract(policy, Limits())
    if target not in contract.specs or not contract.enforce:
        return None
    for older, newer in itertools.pairwise(contract.names[contract.names.index(target) :]):
        has_step = declared is not None and declared.versions[newer].downgrade not in (None, unchanged)
        if not has_step and (reason := _why_refused(contract, newer, older)):
            subject = (
                f"Version {newer} of {task} has no downgrade function, so producers with this code"
                if declared
                else f"Unless version {newer} of {task} has a downgrade function, producers that have it"
            )
            return f"{subject} will fail to send calls that do not fit version {older}. {reason}"
    return None


def _why_refused(contract: ResolvedContract, newer: VersionName, older: VersionName) -> str | None:
    spec = contract.specs[older]
    extra = sorted(contract.specs[newer].names - spec.names)
    if extra and spec.names and not spec.payload.invites_other_keys:
        return f"That version does not take {', '.join(map(repr, extra))}."
    return compatibility.fit(contract, newer, older).reason
