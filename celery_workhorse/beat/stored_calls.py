"""The signature of a stored schedule: checked, versioned and encrypted as a message's, but without ids."""

import contextlib
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from celery.canvas import maybe_signature
from kombu import serialization
from kombu.utils.encoding import ensure_bytes

from celery_workhorse.broker import fields
from celery_workhorse.contracts import signatures, tags
from celery_workhorse.contracts.errors import MAX_BYTES, SizeLimitError, VersionName, WorkhorseError
from celery_workhorse.contracts.headers import ARGUMENT_NAMES, version_name
from celery_workhorse.contracts.redaction.calls import WRAPPER_TASKS, HeaderResolver
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.contracts.signatures import CONTAINERS, LINKS, MAPS, Signature, Supplied
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.encryption import messages, shared_arguments
from celery_workhorse.encryption.keyring import Keyring
from celery_workhorse.message import Accept, UndecodableError, accepted_by, decode
from celery_workhorse.task import (
    embedded_signatures,
    instances,
    outgoing_secrets,
    previous_names,
    sending,
    tagging,
)
from celery_workhorse.task.call_secrets import running_secrets
from celery_workhorse.task.decryption import decrypted
from celery_workhorse.task.flow_sending import UNIQUE_KEY, key_in_canvas
from celery_workhorse.task.registry import EMBEDDED_SECONDS, ContractRegistry
from celery_workhorse.upstream import models

# What freezing or sending a signature leaves in its options. Each tick must get its own.
_OF_ONE_SEND = frozenset({"task_id", "group_id", "group_index", "root_id", "parent_id", "reply_to", "chord"})

_PARTS = ("tasks", "header", "body")


class Encoded(NamedTuple):
    content_type: str
    content_encoding: str
    body: bytes

    @property
    def serializer(self) -> str:
        return str(serialization.registry.type_to_name.get(self.content_type))

    def signature(self, accept: Accept) -> Signature:
        """Raises ``UndecodableError``."""
        signature: Signature = decode(self.body, self.content_type, self.content_encoding, None, accept)
        if not signatures.is_signature(signature):
            raise UndecodableError("It is not a signature.")
        return signature


def checked(app: Any, database: Database | None, given: Any) -> Signature:
    """A plain copy, with its versions. Raises what sending it would raise."""
    if not signatures.is_signature(given):
        raise ConfigurationError(
            f"A schedule needs a signature, such as report.s(), and not a {type(given).__name__}."
        )
    registry, running = ContractRegistry.of(app), running_secrets()
    signature = _without_ids(_as_beat_sends(app, given))
    signature = shared_arguments.give_to_members({"it": signature}, ["it"], registry.resolve)["it"]
    if not signatures.first_tasks(signature):
        raise ConfigurationError("The canvas of a schedule must have a task.")
    if fault := fields.fault_in_signatures({"chord": signature}):
        raise ConfigurationError(f"The schedule was not stored. {fault}.")
    for one in fields.signatures_in({"chord": signature}):
        if (stated := one["options"].get(tagging.GIVEN)) is not None:
            tagging.check_given(registry, one["task"], stated)
            one["options"][tagging.GIVEN] = tags.sound(stated)
    alone = signature["kwargs"]["tasks"] if signature["subtask_type"] == "group" else [signature]
    may_be_unique = set(map(id, alone))
    stamp_version = embedded_signatures.version_stamper(registry, database)

    def check(one: Signature, supplied: Supplied) -> Signature:
        name = one["task"]
        if one["options"].get(UNIQUE_KEY) is not None and id(one) not in may_be_unique:
            raise key_in_canvas(name)
        one = _with_flat_arguments(registry, one, supplied)
        if supplied == 0:
            # No publish follows that would find a pin which this process has not heard of.
            registry.selection(database, name, EMBEDDED_SECONDS)
            call, _ = sending.prepare(registry, database, signatures.call_of(one), one["options"])
            headers = outgoing_secrets.headers_with_secrets(registry, running, call)
            one = signatures.with_values(one, call)
        else:
            one = outgoing_secrets.with_passed_secrets(
                registry, running, stamp_version(one, supplied), supplied
            )
            headers = outgoing_secrets.headers_with_secrets(registry, running, signatures.call_of(one))
        one = signatures.with_headers(one, headers) if headers.are_worth_sending else one
        # So that a command without the app's code can tell which positional argument is a secret.
        if names := registry.parameters_of(_target_of(one)["task"]):
            one = {**one, "options": {**one["options"], ARGUMENT_NAMES: ",".join(names)}}
        return one

    result: Signature = signatures.rewrite(signature, check, 0)
    return result


def _as_beat_sends(app: Any, signature: Signature) -> Signature:
    """Beat knows chains, groups and chords. It would send a map to the queue of Celery's own task."""
    if signature["task"] not in MAPS:
        return signature
    options = {"route_name": _target_of(signature)["task"], **signature["options"]}
    if signature["task"] == "celery.chunks":
        signature = maybe_signature(signature, app=app).group()
    return {**signature, "options": options}


def _without_ids(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_without_ids(item) for item in value]
    if not signatures.is_signature(value):
        return value
    name, kwargs, given = value["task"], dict(value.get("kwargs") or {}), value.get("options") or {}
    if given.get("eta") is not None or isinstance(given.get("expires"), datetime | str):
        raise ConfigurationError(
            f"{name} has a fixed time as its eta or expires, which would be the same at every tick. "
            "Give countdown and expires in seconds, which count from each tick."
        )
    if value.get("subtask_type") in CONTAINERS:
        kwargs.update({part: _without_ids(kwargs[part]) for part in _PARTS if part in kwargs})
    elif name in MAPS:
        kwargs.update(task=_without_ids(signatures.map_target(kwargs)), it=list(kwargs["it"]))
    options = {
        key: _without_ids(item) if key in LINKS else item
        for key, item in given.items()
        if key not in _OF_ONE_SEND
    }
    return {"args": (), "subtask_type": None, **value, "kwargs": kwargs, "options": options}


def _with_flat_arguments(registry: ContractRegistry, signature: Signature, supplied: Supplied) -> Signature:
    """The steps that ``apply_async`` takes before it makes a message."""
    name, args, kwargs = signature["task"], signature["args"], signature["kwargs"]
    if name in WRAPPER_TASKS or (task := registry.tasks.get(name)) is None:
        return signature
    if registry.declared(name):
        args, kwargs = instances.flat_call(task, args, kwargs, signature["options"], partial=supplied != 0)
    elif supplied is not None:
        if task.typing and hasattr(task, "__header__"):
            task.__header__(*[None] * supplied, *args, **kwargs)
        args, kwargs = (args, kwargs) if supplied else models.dump_arguments(task, args, kwargs)
    return {**signature, "args": args, "kwargs": kwargs}


def _target_of(signature: Signature) -> Signature:
    return signatures.map_target(signature["kwargs"]) if signature["task"] in MAPS else signature


def first_task(signature: Signature) -> str:
    return str(_target_of(signatures.first_tasks(signature)[0])["task"])


def serializer_of(app: Any, signature: Signature) -> str:
    """That of its first message, which carries the later steps."""
    first = signatures.first_tasks(signature)[0]
    stated = first["options"].get("serializer") or signature["options"].get("serializer")
    task = ContractRegistry.of(app).tasks.get(first["task"])
    return str(stated or getattr(task, "serializer", None) or app.conf.task_serializer)


def versions_in(signature: Signature) -> list[str]:
    """For the column ``versions``. A downgraded call also needs the version of its original."""
    found = set()

    def note(one: Signature, _: Supplied) -> Signature:
        call = signatures.call_of(_target_of(one))
        task, version = call.contract_headers.task, call.contract_headers.version
        found.add(version_key(task, version))
        if isinstance(call.original, Mapping):
            found.add(version_key(task, version_name(call.original.get("version")), is_original=True))
        return one

    signatures.rewrite(signature, note, 0)
    return sorted(found)


def tags_in(app: Any, database: Database, signature: Signature) -> list[str]:
    """For the column ``tags``: those of all its tasks, so that erasing any of them deletes the schedule."""
    registry, found = ContractRegistry.of(app), set[str]()

    def add(task: str, some: tags.Tags) -> None:
        found.update(tags.to_column(tagging.storable(database, task, some)) or ())

    def note(one: Signature, supplied: Supplied) -> Signature:
        call = signatures.call_of(one)
        if supplied is None:
            call = call._replace(args=())
        # The migration of a later step may need the result that is not there yet.
        with contextlib.suppress(WorkhorseError):
            whole = call._replace(args=[*[None] * (supplied or 0), *call.args])
            add(one["task"], tagging.of_call(registry, whole, ""))
        return one

    signatures.rewrite(signature, note, 0)
    for one in fields.signatures_in({"chord": signature}):
        add(one["task"], tags.sound(one["options"].get(tagging.GIVEN)))
    return sorted(found)


def version_key(task: str, version: VersionName | None, *, is_original: bool = False) -> str:
    return f"{'~' * is_original}{'' if version is None else version} {task}"


def read_version_key(key: str) -> tuple[str, VersionName | None, bool]:
    version, _, task = key.removeprefix("~").partition(" ")
    return task, version_name(version), key.startswith("~")


def encode(app: Any, signature: Signature, serializer: str, resolve: HeaderResolver | None = None) -> Encoded:
    """Encrypts its secrets, if the app has keys."""
    encrypter = messages.Encrypter(Keyring.of(app), serializer, resolve or ContractRegistry.of(app).resolve)
    content_type, encoding, data = serialization.dumps(encrypter.signature(signature, 0)[0], serializer)
    body = data.encode(encoding) if isinstance(data, str) else ensure_bytes(data)
    if len(body) > MAX_BYTES:
        raise SizeLimitError(first_task(signature), "payload", len(body), MAX_BYTES)
    return Encoded(content_type, encoding, body)


def plain(app: Any, encoded: Encoded) -> Signature:
    """Raises ``UndecodableError`` and ``DecryptionError``."""
    signature: Signature = messages.rewrite_signature(
        encoded.signature(accepted_by(app)),
        0,
        lambda call, *_: decrypted(app, call, None),
        ContractRegistry.of(app).resolve,
    )
    return signature


def for_tick(app: Any, encoded: Encoded) -> Signature:
    """Each call is a new one in the version that it was written in, so today's checks and pins apply."""
    registry = ContractRegistry.of(app)

    def as_new(one: Signature, _: Supplied) -> Signature:
        name, options = one["task"], {k: v for k, v in one["options"].items() if k != ARGUMENT_NAMES}
        if name not in registry.tasks and (task := previous_names.renamed_tasks(app).get(name)):
            name, options = task.name, {**options, **previous_names.renamed_fields(task, options)}
        one = {**one, "task": name, "options": options}
        if name in MAPS:
            return {**one, "kwargs": {**one["kwargs"], "task": as_new(one["kwargs"]["task"], 0)}}
        if registry.is_plain(name):
            return one
        call, contract = signatures.call_of(one), registry.declared(name)
        if contract is None:
            # Without the task's code it is sent as it is, and its worker checks it.
            return signatures.with_headers(one, call.contract_headers.replace(continues=True))
        headers = contract.as_sent(call.contract_headers).replace(continues=False)
        with contextlib.suppress(LookupError, TypeError):
            # A pin that has been lifted must not go on to take from its ticks what the downgrade drops.
            newer = contract.version_headers[call.original["version"]].with_sensitive(headers.sensitive)
            return signatures.with_call(one, Call(newer, (), call.original["payload"]))
        return signatures.with_headers(one, headers)

    signature: Signature = signatures.rewrite(plain(app, encoded), as_new, 0)
    return signature
