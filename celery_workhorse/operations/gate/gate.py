"""The gate before a deploy: would this code break a stored contract, a stored call or a schedule?"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from celery_workhorse.beat import stored_rows
from celery_workhorse.contracts.call_shapes import SHAPE
from celery_workhorse.contracts.function_signatures import from_text
from celery_workhorse.contracts.signatures import MAPS
from celery_workhorse.contracts.stored_contract import Policy
from celery_workhorse.contracts.task_contract import TaskContract
from celery_workhorse.db import contracts, task_parameters
from celery_workhorse.message import Accept, UndecodableError, accepted_by
from celery_workhorse.operations import message_calls
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.dead_letters.dead_letters import version_of
from celery_workhorse.operations.errors import NextStep
from celery_workhorse.operations.gate import lockfile, proof, schedules, stored_schedules
from celery_workhorse.operations.gate.trial import GIVE_KEYS, Failure, Trial, Untried, without_warnings
from celery_workhorse.operations.stored_rows import StoredMessage
from celery_workhorse.operations.verdict import Meter, Problem, Verdict, edits
from celery_workhorse.operations.versions import version_references
from celery_workhorse.operations.versions.version_references import TABLES

# How Python words a call that does not fit its function, or pydantic an argument that it refuses.
_CALL_ERROR = re.compile(
    r"TypeError\(.*\(\) (missing \d+ required|takes .*argument|got (an unexpected|multiple|some positional))"
    r"|\d+ validation errors? for "
)


def check(admin: Admin, ignored: Sequence[str], meter: Meter, baseline: Path | None = None) -> Verdict:
    """Writes nothing. ``ignored`` has patterns for the tasks of other apps that share the database.

    ``baseline`` is the running release's lock file, which goes before what the workers have recorded.
    """
    earlier = {task: from_text(text) for task, text in task_parameters.read_all(admin.database).items()}
    if baseline is not None:
        earlier.update(
            {name: task.parameters.signature for name, task in lockfile.read(baseline).tasks.items()}
        )
    policies = {policy.task: policy for policy in contracts.read_all(admin.database)}
    trial = Trial(admin.app, policies, ignored)
    for name, policy in policies.items():
        contract = trial.contracts.get(getattr(trial.tasks.get(name), "name", name))
        if contract is not None and not trial.ignores(name):
            where = "the stored one" if name == contract.task else f"the one that is stored for {name}"
            trial.problems += edits(policy, contract.as_policy(), where)
            trial.problems += _lost_pin(contract) if name == contract.task else ()
    accept = accepted_by(admin.app)
    total = sum(version_references.count(admin.database, table) for table in TABLES)
    total += stored_rows.count(admin.database)
    with without_warnings(), meter("Trying", total) as progress:
        stored_schedules.try_all(trial, admin.database, progress)
        for table in TABLES:
            for batch in version_references.scan(admin.database, table):
                for row in batch:
                    _try_message(trial, row, accept, is_dead=table == "dead_letter")
                progress(len(batch))
        schedules.try_stored(trial, offline=False)
        trial.problems += proof.problems(trial, earlier, policies)
        # These were written for this code, so they need no proof.
        schedules.try_in_code(trial, offline=False)
    return trial.verdict()


def check_without_database(app: Any, ignored: Sequence[str]) -> Verdict:
    """For another broker, whose messages cannot be read without taking them."""
    trial = Trial(app, {}, ignored)
    trial.not_tried.append(
        "The queued messages, because only a workhorse:// broker's can be read. "
        "Use --lock FILE to find the changes that could break one."
    )
    with without_warnings():
        schedules.try_in_code(trial, offline=False)
        schedules.try_stored(trial, offline=False)
    return trial.verdict()


def _lost_pin(contract: TaskContract) -> Iterator[Problem]:
    policy: Policy | None = contract.policy
    if policy and policy.pinned is not None and contract.selected not in contract.specs:
        reason = (
            f"This code drops version {policy.pinned} of {policy.task}, which is pinned, so it could send no "
            f"such task. Keep the version, or lift the pin."
        )
        yield Problem(
            "dropped", policy.task, policy.pinned, reason, next_steps=[NextStep("unpin", task=policy.task)]
        )


def _try_message(trial: Trial, row: StoredMessage, accept: Accept, *, is_dead: bool) -> None:
    try:
        message, errors = message_calls.decrypt_message(trial.app, message_calls.decode_message(row, accept))
        inside = message_calls.embedded(message)
    except UndecodableError as error:
        inside = []
        reason = f"A message of {row.task} cannot be read. {error}" if row.task in trial.tasks else None
        own = None if trial.ignores(row.task) else Failure(row.task, version_of(row.version), "", reason)
    else:
        is_map = row.task in MAPS
        own = trial.failure(message.call, shape=None if is_map else message.stored.headers.get(SHAPE))
        for problem in () if trial.ignores(row.task) else errors:
            if problem.missing_key:
                what = f"call of {{}}, because this app lacks the key {problem.missing_key}"
                trial.untried[Untried(problem.task, None, what, obstacle=GIVE_KEYS)] += 1
            else:
                own = own or Failure(row.task, version_of(row.version), "DecryptionError", str(problem))
    if own and is_dead and _died_of(row, own):
        trial.remark("dead letter of {} that could not be run before this release either", row.task)
    elif own:
        trial.note(own, "dead letter" if is_dead else "queued call", row.task_id)
    for embedded in inside:
        if failure := trial.failure_of_embedded(embedded):
            trial.note(failure, "embedded signature", row.task_id)


def _died_of(row: StoredMessage, failure: Failure) -> bool:
    """Such a dead letter would stop every deploy, though none of them has broken it."""
    if failure.reason is None:
        return False
    if failure.error == "TypeError":
        return bool(_CALL_ERROR.match(row.error or ""))
    return (row.error or "").startswith(f"{failure.error}(") or row.reason == "undecodable"
