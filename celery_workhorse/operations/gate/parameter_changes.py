"""Whether a task still takes the calls that its function took in an earlier release."""

from inspect import Signature

from celery_workhorse.contracts import function_signatures
from celery_workhorse.contracts.definition import unchanged
from celery_workhorse.contracts.errors import VersionName
from celery_workhorse.contracts.stored_contract import Policy
from celery_workhorse.contracts.task_contract import TaskContract


def breaking(
    before: Signature, after: Signature, contract: TaskContract | None, earlier: Policy | None
) -> list[str]:
    """``contract`` is the task's present one, and ``earlier`` the one that it had with ``before``."""
    if contract is None:
        return function_signatures.breaking_changes(before, after)
    version = _version_of_calls(contract, earlier)
    if version not in contract.specs:
        return []
    spec, changes = contract.specs[version], []
    if earlier is None and not contract.function.passes_through:
        old_order = [p.name for p in before.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
        new_order = [name for name in spec.parameters or () if name in old_order]
        if contract.typing and new_order != old_order:
            changes.append(
                f"version {version} needs parameters={old_order} for the calls that have no version"
            )
    if not are_migrated(contract, earlier):
        enforced = earlier is not None and earlier.documents[version]["enforce"]
        changes += function_signatures.breaking_changes_by_name(
            before, after, spec.payload if enforced else None
        )
    return changes


def are_migrated(contract: TaskContract | None, earlier: Policy | None) -> bool:
    """Whether the earlier release's calls pass through a function that may change them."""
    if contract is None:
        return False
    version = _version_of_calls(contract, earlier)
    if version not in contract.specs:
        return True
    later = contract.names[contract.names.index(version) + 1 :]
    return any(contract.versions[name].migrate is not unchanged for name in later)


def _version_of_calls(contract: TaskContract, earlier: Policy | None) -> VersionName:
    # Calls that were queued before there was a contract have no version.
    return list(earlier.documents)[-1] if earlier else contract.contract.unversioned
