"""What a check before a deploy finds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from celery_workhorse.contracts import stored_contract
from celery_workhorse.contracts.compatibility import Fit
from celery_workhorse.contracts.errors import VersionName
from celery_workhorse.contracts.stored_contract import Policy
from celery_workhorse.operations.errors import NextStep
from celery_workhorse.operations.selections import Progress

# Given a label and a total, shows the progress of the block.
Meter = Callable[[str, int], AbstractContextManager[Progress]]


class Problem(NamedTuple):
    # edited, dropped, fails, queue, refuted, signature, unlocked or unproved.
    kind: str
    task: str
    version: VersionName | None
    reason: str
    # Some of the tasks that are affected, where those were read.
    ids: Sequence[str] = ()
    next_steps: Sequence[NextStep] = ()


class Verdict(NamedTuple):
    problems: list[Problem]
    # Stored calls and schedules that were put through a worker's steps.
    tried: int = 0
    not_tried: Sequence[str] = ()
    # One for each step that is ``migrate=unchanged``.
    unchanged: Sequence[Fit] = ()


def edits(stored: Policy, declared: Policy, where: str) -> Iterator[Problem]:
    for name, document in declared.documents.items():
        before = stored.documents.get(name)
        # A version that is not enforced is a draft, and may change.
        if (
            before
            and before["enforce"]
            and (changed := stored_contract.changes(before, document, declared.sensitive))
        ):
            reason = (
                f"Version {name} of {declared.task} differs from {where} in: {', '.join(changed)}. "
                "Put it back, and add a new version."
            )
            yield Problem("edited", declared.task, name, reason)
