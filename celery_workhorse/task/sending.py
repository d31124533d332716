"""Checks and labels every task message on its way to the broker."""

import functools
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from celery import current_task

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.call_shapes import SHAPE
from celery_workhorse.contracts.errors import VersionName
from celery_workhorse.contracts.headers import (
    ARGUMENT_NAMES,
    ENCRYPTED,
    KEY_IDS,
    LABEL,
    ORIGINAL,
    VERSION,
    ContractHeaders,
)
from celery_workhorse.contracts.redaction.by_name import secrets_in_call
from celery_workhorse.contracts.redaction.calls import (
    WRAPPER_TASKS,
    redact_call,
)
from celery_workhorse.contracts.redaction.secrets import NO_SECRETS
from celery_workhorse.contracts.resolved_contract import Call, ResolvedContract
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConfigurationError, StaleSelection
from celery_workhorse.db.publishing import SELECTION, TASK_FIELDS
from celery_workhorse.encryption.keyring import Keyring
from celery_workhorse.encryption.messages import Content, Encrypter
from celery_workhorse.message import TaskMessage
from celery_workhorse.task import (
    call_origin,
    call_shapes,
    checked_calls,
    embedded_signatures,
    flow_sending,
    outgoing_secrets,
    reprs,
    size_limits,
    tagging,
)
from celery_workhorse.task.call_secrets import running_secrets
from celery_workhorse.task.flow_control import FLOW_CONTROL
from celery_workhorse.task.flow_sending import UNIQUE_KEY
from celery_workhorse.task.registry import ContractRegistry, database_of
from celery_workhorse.task.requests import call_of
from celery_workhorse.upstream.running import running_task
from celery_workhorse.upstream.sending import marked_serializer, represent

OWN_FIELDS = (VERSION, LABEL, ORIGINAL, ENCRYPTED, KEY_IDS, ARGUMENT_NAMES, SHAPE, reprs.CHECKSUM)

# Each further try needs another change of policy within one round trip.
STALE_TRIES = 10


class ScheduledCall(NamedTuple):
    """A schedule that beat is sending."""

    task: str
    name: str
    in_code: bool
    version: VersionName | None = None


scheduled_call: ContextVar[ScheduledCall | None] = ContextVar("firing", default=None)


def without_own_fields(fields: Mapping[str, Any] | None) -> dict[str, Any]:
    kept = dict(fields or {})
    for key in OWN_FIELDS:
        kept.pop(key, None)
    return kept


def send(app: Any, publish: Any, producer: Any, name: str, message: Any, **options: Any) -> Any:
    token = call_origin.send_depth.set(call_origin.send_depth.get() + 1)
    try:
        registry = ContractRegistry.of(app)
        if tagging.may_have_tags(registry, name, options):
            publish = functools.partial(tagging.publish_with_tags, registry, publish)
        if UNIQUE_KEY in options or getattr(registry.tasks.get(name), FLOW_CONTROL, None):
            return flow_sending.send(_send_checked, app, publish, producer, name, message, **options)
        return _send_checked(app, publish, producer, name, message, **options)
    finally:
        call_origin.send_depth.reset(token)


def _send_checked(app: Any, publish: Any, producer: Any, name: str, message: Any, **options: Any) -> Any:
    registry = ContractRegistry.of(app)
    unsent = TaskMessage.unsent(message.headers, message.body)
    checked_calls.check(registry.tasks.get(name), producer, name, unsent, options)
    if unsent.is_protocol_1:
        Keyring.of(app)  # Raises if the app has keys, which this protocol cannot use.
        database = database_of(producer.connection)
        if registry.selection(database, name).contract is not None:
            raise ConfigurationError(f"{name} has a contract, which needs task_protocol = 2.")
        identity = {TASK_FIELDS: unsent.fields} if database else {}
        if event := message.sent_event:
            shown = redact_call(name, None, *unsent.parts[:2], registry.resolve)
            event.update(zip(("args", "kwargs"), represent(app, *shown), strict=True))
        return publish(producer, name, message, **without_own_fields(options), **identity)
    args, kwargs, embed = unsent.parts
    extra_headers = options.get("headers") or ()
    serializer = options.get("serializer") or app.conf.task_serializer
    is_opaque = serializer != "json" and outgoing_secrets.hides_the_body(serializer, producer)
    running = NO_SECRETS if running_task() is None else running_secrets()
    parameters, database = registry.parameters_of(name), database_of(producer.connection)
    if registry.is_plain(name) and not (
        LABEL in options
        or VERSION in options
        or ENCRYPTED in options
        or LABEL in extra_headers
        or SHAPE in options
        or SHAPE in extra_headers
        or message.headers["retries"]
        or any(embed.values())
        or name in WRAPPER_TASKS
        or registry.limits.payload
        or is_opaque
        or running is not NO_SECRETS
        or secrets_in_call(registry.names, parameters, args, kwargs)
    ):
        message.headers.update(reprs.for_sending(app, message, options))
        if args and parameters:
            message.headers[ARGUMENT_NAMES] = ",".join(parameters)
        if database:
            message.headers.update(call_shapes.header(registry.tasks, name, None, args, kwargs))
        return publish(producer, name, message, **options)

    call = _retried_call(name, unsent, options) or stated_call(name, args, kwargs, options)
    keyring = Keyring.of(app)
    has_ciphertexts = bool(call.encrypted)
    if any(embed.values()):
        tagging.check_embedded(registry, database, unsent)
        stamp_version = embedded_signatures.version_stamper(registry, database)

        def visit(signature: signatures.Signature, supplied: signatures.Supplied) -> signatures.Signature:
            # A worker without keys passes ciphertexts on too: with the errbacks of a task that it fails.
            nonlocal has_ciphertexts
            has_ciphertexts = has_ciphertexts or ENCRYPTED in (signature.get("options") or ())
            signature = stamp_version(signature, supplied)
            if database:
                signature = call_shapes.stamped(registry.tasks, signature)
            return outgoing_secrets.with_passed_secrets(registry, running, signature, supplied)

        embed = signatures.rewrite_embedded(embed, visit)
    passed_on = without_own_fields(options)
    if extra_headers:
        passed_on["headers"] = without_own_fields(options["headers"])
    tries = STALE_TRIES
    while True:
        written, revision = prepare(registry, database, call, options)
        if name not in registry.tasks:
            written = written._replace(contract_headers=registry.if_renamed(written.contract_headers))
        written = written._replace(
            contract_headers=outgoing_secrets.headers_with_secrets(registry, running, written)
        )
        if revision is not None:
            passed_on[SELECTION] = revision
        content, key_ids = Content(written, embed), None
        if keyring.ids or has_ciphertexts:
            encrypter = Encrypter(keyring, serializer, registry.resolve)
            content, key_ids = encrypter.message(content, str(message.headers["id"]))
            passed_on["serializer"] = serializer if key_ids is None else marked_serializer(serializer)
        outgoing = outgoing_secrets.redacted_message(
            registry, message, written, content.body, options, is_opaque
        )
        if key_ids is not None:
            outgoing.headers[KEY_IDS] = key_ids
        if database:
            sent = (written.contract_headers.version, written.args, written.kwargs)
            outgoing.headers.update(call_shapes.header(registry.tasks, name, *sent, options.get(SHAPE)))
        try:
            return publish(producer, name, outgoing, **passed_on)
        except StaleSelection:
            tries -= 1
            if database is None or not tries:
                raise
        registry.refresh(database, name)


def stated_call(name: str, args: Any, kwargs: Any, options: Mapping[str, Any]) -> Call:
    return Call(
        signatures.stated_headers(name, options),
        args or (),
        kwargs or {},
        options.get(ORIGINAL),
        options.get(ENCRYPTED),
    )


def _retried_call(name: str, message: TaskMessage, options: Mapping[str, Any]) -> Call | None:
    """The retry of a task that has no contract here, though its message may have one."""
    if LABEL in options or not message.headers["retries"]:
        return None
    args, kwargs, _ = message.parts
    if current_task and current_task.request.id == message.headers["id"]:
        # Not from the headers, which retry(headers=...) replaces.
        sent = call_of(name, current_task.request)
        is_same_call = list(args) == list(sent.args) and kwargs == sent.kwargs if sent.original else False
        return Call(
            sent.contract_headers.replace(continues=True),
            args,
            kwargs,
            sent.original if is_same_call else None,
            sent.encrypted,
        )
    if LABEL in (options.get("headers") or ()):
        return Call(ContractHeaders.read(name, options["headers"]).replace(continues=True), args, kwargs)
    return None


def prepare(
    registry: ContractRegistry, database: Database | None, call: Call, options: Mapping[str, Any]
) -> tuple[Call, int | None]:
    """The call as its message is to hold it, and the revision of the policy that chose its version."""
    contract_headers = call.contract_headers
    if contract_headers.continues or call.encrypted:
        # Refusing it here would fail its parent. It is checked when it starts.
        contract_headers = contract_headers.replace(continues=False)
        declared = registry.declared(contract_headers.task)
        return call._replace(
            contract_headers=contract_headers.with_sensitive(declared.sensitive)
            if declared
            else contract_headers
        ), None
    if contract_headers.task in signatures.MAPS:
        call = call._replace(
            kwargs=embedded_signatures.stamp_map_version(
                registry, database, contract_headers.task, call.kwargs
            )
        )

    def write(contract: ResolvedContract | None) -> Call:
        if contract is not None:
            return contract.write(
                call if contract_headers.version is not None else _scheduled(contract, call, options)
            )
        limit = registry.limits.payload
        if limit and size_limits.is_limited(registry, contract_headers.task):
            error = size_limits.size_error(contract_headers.task, "payload", [call.args, call.kwargs], limit)
            if error:
                raise error
        return call

    return registry.check_against_selected(database, contract_headers.task, write)


def _scheduled(contract: ResolvedContract, call: Call, options: Mapping[str, Any]) -> Call:
    """A schedule that is stored outside the code may be of any age."""
    schedule = scheduled_call.get()
    if schedule is None or schedule.task != contract.task:
        # Django's admin runs a stored schedule by itself, with this header.
        name = (options.get("headers") or {}).get("periodic_task_name")
        if name is None or current_task:
            return call
        schedule = ScheduledCall(contract.task, str(name), in_code=False)
    if schedule.in_code:
        return call._replace(
            contract_headers=ContractHeaders.read(contract.task, {VERSION: schedule.version})
        )
    return call._replace(contract_headers=contract.infer_version(call, schedule.name))
