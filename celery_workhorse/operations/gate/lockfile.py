"""The contracts and what each task takes, as a file to commit, so that CI needs no database."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jsonschema

from celery_workhorse.contracts.errors import ContractDefinitionError
from celery_workhorse.contracts.files import read_json
from celery_workhorse.contracts.headers import version_name
from celery_workhorse.contracts.pointers import pointer
from celery_workhorse.contracts.schemas.checks import check_bundle
from celery_workhorse.contracts.sensitive import Sensitive
from celery_workhorse.contracts.stored_contract import Document, Policy
from celery_workhorse.operations.errors import BadRequest
from celery_workhorse.operations.gate import locked_tasks, schedules
from celery_workhorse.operations.gate.locked_tasks import LockedTask
from celery_workhorse.operations.gate.trial import Trial, without_warnings
from celery_workhorse.operations.text import counted
from celery_workhorse.operations.verdict import Problem, Verdict, edits
from celery_workhorse.task import previous_names

_FORMAT = 1

# What a version promises. Whether it has a migration is the code's own affair.
_FIELDS: dict[str, Any] = {
    "parameters": {"type": ["array", "null"], "items": {"type": "string"}},
    "parameters_inferred": {"type": "boolean"},
    "payload": {"type": ["object", "boolean"]},
    "result": {"type": ["object", "boolean"]},
    "sensitive": {"type": "object"},
    "max_payload_bytes": {"type": ["integer", "null"]},
    "max_result_bytes": {"type": ["integer", "null"]},
    "enforce": {"type": "boolean"},
}

_VERSION = {"type": "object", "required": list(_FIELDS), "properties": _FIELDS}
_VERSIONS = {"type": "object", "minProperties": 1, "additionalProperties": _VERSION}
_SHAPE = {
    "type": "object",
    "required": ["format", "tasks"],
    "properties": {
        "format": {"const": _FORMAT},
        "tasks": {"type": "object", "additionalProperties": _VERSIONS},
        # A file of an earlier release lacks some of these.
        "signatures": {"type": "object", "additionalProperties": {"type": "string"}},
        "hints": {
            "type": "object",
            "additionalProperties": {"type": "object", "additionalProperties": {"type": "object"}},
        },
        "queues": {"type": "object", "additionalProperties": {"type": "string"}},
    },
}


class Lock(NamedTuple):
    policies: dict[str, Policy]
    tasks: dict[str, LockedTask]


def check(app: object, path: Path, ignored: Sequence[str] = ()) -> Verdict:
    locked = read(path)
    trial = Trial(app, locked.policies, ignored)
    present = locked_tasks.declared(trial)
    unrecorded = [
        name
        for name, task in present.items()
        if name not in locked.tasks or locked.tasks[name].as_json() != task.as_json()
    ]
    verdict = _verdict(trial, locked, present, path)
    if unrecorded and not verdict.problems:
        note = (
            f"The present parameters, type hints or queues of {counted(len(unrecorded), 'task')}, such as "
            f"{unrecorded[0]}, are not in {path}, so it does not guard them. "
            "Add --update, and commit the file."
        )
        verdict = verdict._replace(not_tried=[*verdict.not_tried, note])
    return verdict


def update(app: object, path: Path, ignored: Sequence[str] = ()) -> Verdict:
    """Writes the file, and returns what a check would have said of the old one."""
    locked = read(path) if path.exists() else Lock({}, {})
    trial = Trial(app, locked.policies, ignored)
    tasks = {}
    for task, policy in _declared(trial).items():
        before = next(
            (locked.policies[name] for name in _names(trial, task) if name in locked.policies), None
        )
        tasks[task] = {
            str(name): _entry(document, before, name) for name, document in policy.documents.items()
        }
    present = locked_tasks.declared(trial)
    entries = {name: task.as_json() for name, task in present.items()}
    # Until the option is removed, queued calls may have these names, and its removal is to be noticed.
    for name, task in sorted(previous_names.renamed_tasks(app).items()):
        if task.name in entries:
            entries[name] = entries[task.name]
    sections = {
        section: {name: entry[section] for name, entry in entries.items() if entry[section]}
        for section in locked_tasks.SECTIONS
    }
    _write(path, {"format": _FORMAT, "tasks": tasks, **sections})
    return _verdict(trial, locked, present, path)


def _verdict(trial: Trial, locked: Lock, present: Mapping[str, LockedTask], path: Path) -> Verdict:
    trial.problems += _differences(trial, locked.policies, path)
    trial.problems += locked_tasks.differences(trial, locked.tasks, present, locked.policies, path)
    with without_warnings():
        schedules.try_in_code(trial, offline=True)
        schedules.try_stored(trial, offline=True)
    return trial.verdict()


def _write(path: Path, data: dict[str, Any]) -> None:
    # ASCII, so that no editor or checkout can change its meaning by changing its encoding.
    content = json.dumps(data, indent=2).encode() + b"\n"
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        # A checkout with Windows' line ends is left alone if it says the same.
        if not (target.exists() and target.read_bytes().replace(b"\r\n", b"\n") == content):
            draft.write_bytes(content)
            draft.replace(target)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise BadRequest(f"Cannot write {path}: {error.strerror}.") from None


def _declared(trial: Trial) -> dict[str, Policy]:
    return {
        task: contract.under(None, contract.limits).as_policy()
        for task, contract in trial.contracts.items()
        if not trial.ignores(task)
    }


def _names(trial: Trial, task: str) -> list[str]:
    return [task, *previous_names.names_of(trial.tasks[task])]


def _entry(document: Document, locked: Policy | None, name: Any) -> Document:
    before = locked.documents.get(name) if locked else None
    if before and document["parameters_inferred"] and not before["parameters_inferred"]:
        # The function gave this order while the version was the last. Only the file still knows it.
        document = {**document, "parameters": before["parameters"], "parameters_inferred": False}
    return {field: document[field] for field in _FIELDS}


def _differences(trial: Trial, locked: Mapping[str, Policy], path: Path) -> Iterator[Problem]:
    declared = _declared(trial)
    for task in sorted(name for name in locked.keys() | declared.keys() if not trial.ignores(name)):
        present = declared.get(getattr(trial.tasks.get(task), "name", task))
        before, after = (policy.documents if policy else {} for policy in (locked.get(task), present))
        if present and before:
            yield from edits(locked[task], present, f"the one in {path}")
        for name in before:
            if name not in after:
                reason = (
                    f"This code drops version {name} of {task}, which {path} has. Once `contracts list` says "
                    "that it is safe to retire, add --update."
                )
                yield Problem("dropped", task, name, reason)
        for name, document in after.items() if task in declared else ():
            # Until the file has it as enforced, an edit of it would pass unseen.
            if name not in before or document["enforce"] != before[name]["enforce"]:
                state = "is not in" if name not in before else "has another `enforce` in"
                reason = f"Version {name} of {task} {state} {path}. Add --update, and commit the file."
                yield Problem("unlocked", task, name, reason)


def read(path: Path) -> Lock:
    try:
        # Given bytes, json also takes the byte order marks and the UTF-16 of Windows' tools.
        data = read_json(path)
        if isinstance(data, dict) and type(data.get("format")) is int and data["format"] > _FORMAT:
            raise BadRequest(f"{path} has format {data['format']}, which needs a later celery-workhorse.")
        jsonschema.validate(data, _SHAPE)
        return Lock(
            {task: _policy(task, versions) for task, versions in data["tasks"].items()},
            {task: LockedTask.from_json(task, data) for task in data.get("signatures", ())},
        )
    except FileNotFoundError:
        raise BadRequest(f"There is no file {path}. Add --update to write it.") from None
    except OSError as error:
        raise BadRequest(f"Cannot read {path}: {error.strerror}.") from None
    except jsonschema.ValidationError as error:
        cause = f"{error.message[-200:]}, at {pointer(error.absolute_path) or 'the top'}"
    except json.JSONDecodeError as error:
        cause = (
            "it has an unresolved merge conflict" if "\n<<<<<<<" in error.doc else f"it is not JSON ({error})"
        )
    except (ContractDefinitionError, RecursionError, ValueError) as error:
        cause = str(error).rstrip(".")
    raise BadRequest(f"{path} is not a lock file: {cause}. Restore it, or delete it and add --update.")


def _policy(task: str, versions: Mapping[str, Document]) -> Policy:
    documents = {}
    for given, document in versions.items():
        if (name := version_name(given)) is None:
            raise ValueError(f"{given!r}, of {task}, is not a version")
        Sensitive.from_json(document["sensitive"])
        check_bundle(document["payload"])
        check_bundle(document["result"])
        documents[name] = document
    return Policy(task, documents, list(documents)[-1])
