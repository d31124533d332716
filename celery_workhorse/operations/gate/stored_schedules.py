"""Tries what each stored schedule would send at its next tick, paused ones too."""

import collections
from collections.abc import Iterator

from celery_workhorse.beat import stored_calls, stored_rows
from celery_workhorse.beat.beat_entries import storable
from celery_workhorse.contracts.errors import DecryptionError, WorkhorseError
from celery_workhorse.contracts.headers import ContractHeaders
from celery_workhorse.db.database import Database
from celery_workhorse.message import UndecodableError
from celery_workhorse.operations import decoding, message_calls
from celery_workhorse.operations.errors import NextStep
from celery_workhorse.operations.gate.trial import GIVE_KEYS, Failure, Trial, Untried
from celery_workhorse.operations.selections import Progress
from celery_workhorse.operations.text import counted
from celery_workhorse.operations.verdict import Problem
from celery_workhorse.task import previous_names

_NAMED = 5

# Reasons can quote a size or a keyword. Past this many, the rest of a version's are counted together.
_REASONS = 50


def try_all(trial: Trial, database: Database, progress: Progress) -> None:
    counts, names = collections.Counter[Failure](), collections.defaultdict[Failure, list[str]](list)
    app, in_code = storable(str(trial.app.main or "")), trial.app.conf.beat_schedule or ()
    for batch in stored_rows.scan(database):
        for stored in batch:
            if stored.app == app and stored.name in in_code:
                reason = (
                    f"The entry {stored.name!r} of beat_schedule would not be sent, since a stored schedule "
                    "has that name. Rename the entry, or delete that schedule."
                )
                trial.problems.append(Problem("fails", stored.sends, None, reason))
            for failure in set(_failures(trial, stored)):
                if failure.reason and failure not in counts and len(counts) >= _REASONS:
                    failure = failure._replace(error="", reason="They have other reasons than those above.")
                counts[failure] += 1
                if len(names[failure]) < _NAMED:
                    names[failure].append(stored.name)
        progress(len(batch))
    trial.problems += [_problem(trial, failure, count, names[failure]) for failure, count in counts.items()]


def _failures(trial: Trial, stored: stored_rows.StoredCall) -> Iterator[Failure]:
    try:
        calls = message_calls.in_canvas(stored_calls.for_tick(trial.app, stored.call))
    except (WorkhorseError, UndecodableError, *decoding.MALFORMED) as error:
        if trial.ignores(stored.sends):
            return
        if isinstance(error, DecryptionError) and error.missing_key and error.task in trial.tasks:
            what = f"stored schedule of {{}}, because this app lacks the key {error.missing_key}"
            trial.untried[Untried(error.task, None, what, obstacle=GIVE_KEYS)] += 1
        else:
            text = str(error) if isinstance(error, WorkhorseError | UndecodableError) else "It is malformed."
            yield Failure(stored.sends, None, "", text if stored.sends in trial.tasks else None)
        return
    for embedded in calls:
        headers = embedded.call.contract_headers
        contract = None if trial.ignores(headers.task) else trial.contracts.get(headers.task)
        if failure := trial.failure_of_embedded(embedded):
            yield failure
        elif contract and embedded.supplied == 0:
            try:
                # Beat brings it down to the selected version.
                contract.write(embedded.call)
            except WorkhorseError as error:
                yield Failure(headers.task, headers.version, type(error).__name__, str(error))


def _problem(trial: Trial, failure: Failure, count: int, names: list[str]) -> Problem:
    task, version, _, reason = failure
    listed = ", ".join(map(repr, names))
    subject = f"The schedule {listed}" if count == 1 else f"{counted(count, 'schedule')}, such as {listed},"
    if reason is not None:
        return Problem("fails", task, version, f"{subject} would fail: {reason}")
    lack, cure, steps = (
        f"version {version} of {task}",
        "Keep it, or first set each in a version that stays.",
        [],
    )
    if task not in trial.tasks:
        lack, cure = f"the task {task}", previous_names.advice(trial.app, task)
        steps = [NextStep("ignore", task=task)]
    elif (contract := trial.contracts.get(task)) and contract.is_newer(ContractHeaders(task, version)):
        cure, steps = (
            "Roll back with the newer code.",
            [NextStep("rollback", task=task, version=str(contract.last))],
        )
    text = f"{subject} would send {lack}, which this code lacks. {cure}"
    return Problem("dropped", task, version, text, next_steps=steps)
