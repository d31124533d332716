"""The contracts as a file to commit, so that CI can find edits and drops with no database."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jsonschema

from celery_workhorse.admin.contracts import declared_by
from celery_workhorse.admin.errors import BadRequest
from celery_workhorse.admin.gate import Problem, Verdict, edits
from celery_workhorse.contracts.errors import ContractDefinitionError
from celery_workhorse.contracts.files import read_json
from celery_workhorse.contracts.headers import version_name
from celery_workhorse.contracts.pointers import pointer
from celery_workhorse.contracts.schemas.checks import check_bundle
from celery_workhorse.contracts.sensitive import Sensitive
from celery_workhorse.contracts.stored_contract import Document, Policy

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
    },
}


def check(app: object, path: Path) -> Verdict:
    return Verdict(list(_differences(_read(path), _declared(app), path)))


def update(app: object, path: Path) -> Verdict:
    """Writes the file, and returns what a check would have said of the old one."""
    declared = _declared(app)
    locked = _read(path) if path.exists() else {}
    tasks = {
        task: {
            str(name): _entry(document, locked.get(task), name) for name, document in policy.documents.items()
        }
        for task, policy in sorted(declared.items())
    }
    # ASCII, so that no editor or checkout can change its meaning by changing its encoding.
    content = json.dumps({"format": _FORMAT, "tasks": tasks}, indent=2).encode() + b"\n"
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
    return Verdict(list(_differences(locked, declared, path)))


def _declared(app: object) -> dict[str, Policy]:
    return {task: contract.as_policy() for task, contract in declared_by(app).items()}


def _entry(document: Document, locked: Policy | None, name: Any) -> Document:
    before = locked.documents.get(name) if locked else None
    if before and document["parameters_inferred"] and not before["parameters_inferred"]:
        # The function gave this order while the version was the last. Only the file still knows it.
        document = {**document, "parameters": before["parameters"], "parameters_inferred": False}
    return {field: document[field] for field in _FIELDS}


def _differences(
    locked: Mapping[str, Policy], declared: Mapping[str, Policy], path: Path
) -> Iterator[Problem]:
    for task in sorted(locked.keys() | declared.keys()):
        before, after = (side[task].documents if task in side else {} for side in (locked, declared))
        if before and after:
            yield from edits(locked[task], declared[task], f"the one in {path}")
        for name in before:
            if name not in after:
                reason = (
                    f"This code drops version {name} of {task}, which {path} has. Once `contracts list` says "
                    "that it is safe to retire, add --update."
                )
                yield Problem("dropped", task, name, reason)
        for name, document in after.items():
            # Until the file has it as enforced, an edit of it would pass unseen.
            if name not in before or document["enforce"] != before[name]["enforce"]:
                state = "is not in" if name not in before else "has another `enforce` in"
                reason = f"Version {name} of {task} {state} {path}. Add --update, and commit the file."
                yield Problem("unlocked", task, name, reason)


def _read(path: Path) -> dict[str, Policy]:
    try:
        # Given bytes, json also takes the byte order marks and the UTF-16 of Windows' tools.
        data = read_json(path)
        if isinstance(data, dict) and type(data.get("format")) is int and data["format"] > _FORMAT:
            raise BadRequest(f"{path} has format {data['format']}, which needs a later celery-workhorse.")
        jsonschema.validate(data, _SHAPE)
        return {task: _policy(task, versions) for task, versions in data["tasks"].items()}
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
