"""Checks and labels every task message on its way to the broker."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from celery import current_task

from celery_workhorse.contracts import redaction, signatures
from celery_workhorse.contracts.errors import VersionName
from celery_workhorse.contracts.headers import LABEL, ORIGINAL, VERSION, Label
from celery_workhorse.contracts.resolved_contract import Call, KnownContract
from celery_workhorse.store.database import Database
from celery_workhorse.store.errors import ConfigurationError, StaleSelection
from celery_workhorse.store.publishing import SELECTION
from celery_workhorse.task import embedded_signatures, size_limits
from celery_workhorse.task.registry import Catalog, database_of
from celery_workhorse.task.requests import call_of
from celery_workhorse.upstream.sending import represent

# Given as argsrepr, it spares Celery the repr that would be thrown away here.
REPR_TO_COME = "..."

OWN_FIELDS = (VERSION, LABEL, ORIGINAL)

# Each further try needs another change of policy within one round trip.
_STALE_TRIES = 10


class Firing(NamedTuple):
    """A schedule that beat is sending."""

    task: str
    name: str
    in_code: bool
    version: VersionName | None = None


firing: ContextVar[Firing | None] = ContextVar("firing", default=None)


def without_own_fields(fields: Mapping[str, Any] | None) -> dict[str, Any]:
    kept = dict(fields or {})
    for key in OWN_FIELDS:
        kept.pop(key, None)
    return kept


def send(app: Any, publish: Any, producer: Any, name: str, message: Any, **options: Any) -> Any:
    catalog = Catalog.of(app)
    if not isinstance(message.body, tuple):
        if catalog.selection(database_of(producer.connection), name).contract is not None:
            raise ConfigurationError(f"{name} has a contract, which needs task_protocol = 2.")
        return publish(producer, name, message, **without_own_fields(options))
    args, kwargs, embed = message.body
    extra_headers = options.get("headers") or ()
    if catalog.is_plain(name) and not (
        LABEL in options
        or VERSION in options
        or LABEL in extra_headers
        or message.headers["retries"]
        or any(embed.values())
        or name in redaction.CARRIERS
        or catalog.limits.payload
    ):
        return publish(producer, name, message, **options)

    database = database_of(producer.connection)
    call = _retried_call(name, message, options) or stated_call(name, args, kwargs, options)
    if any(embed.values()):
        embed = signatures.rewrite_embedded(embed, embedded_signatures.sealer(catalog, database))
    passed_on = without_own_fields(options)
    if extra_headers:
        passed_on["headers"] = without_own_fields(options["headers"])
    tries = _STALE_TRIES
    while True:
        written, revision = prepare(catalog, database, call, options)
        if revision is not None:
            passed_on[SELECTION] = revision
        try:
            return publish(producer, name, _rebuild(catalog, message, written, embed, options), **passed_on)
        except StaleSelection:
            tries -= 1
            if database is None or not tries:
                raise
        catalog.refresh(database, name)


def stated_call(name: str, args: Any, kwargs: Any, options: Mapping[str, Any]) -> Call:
    return Call(signatures.stated_label(name, options), args or (), kwargs or {}, options.get(ORIGINAL))


def _retried_call(name: str, message: Any, options: Mapping[str, Any]) -> Call | None:
    """The retry of a task that has no contract here, though its message may have one."""
    if LABEL in options or not message.headers["retries"]:
        return None
    args, kwargs, _ = message.body
    if current_task and current_task.request.id == message.headers["id"]:
        # Not from the headers, which retry(headers=...) replaces.
        sent = call_of(name, current_task.request)
        is_same_call = list(args) == list(sent.args) and kwargs == sent.kwargs if sent.original else False
        return Call(sent.label.but(continues=True), args, kwargs, sent.original if is_same_call else None)
    if LABEL in (options.get("headers") or ()):
        return Call(Label.read(name, options["headers"]).but(continues=True), args, kwargs)
    return None


def prepare(
    catalog: Catalog, database: Database | None, call: Call, options: Mapping[str, Any]
) -> tuple[Call, int | None]:
    """The call as its message is to hold it, and the revision of the policy that chose its version."""
    label = call.label
    if label.continues:
        # Refusing it here would fail its parent. It is checked when it starts.
        label = label.but(continues=False)
        declared = catalog.declared(label.task)
        return call._replace(label=label.hiding(declared.sensitive) if declared else label), None
    if label.task in signatures.MAPS:
        call = call._replace(kwargs=embedded_signatures.seal_map(catalog, database, label.task, call.kwargs))

    def write(contract: KnownContract | None) -> Call:
        if contract is not None:
            return contract.write(call if label.version is not None else _scheduled(contract, call, options))
        limit = catalog.limits.payload
        if limit and size_limits.is_limited(catalog, label.task):
            error = size_limits.size_error(label.task, "payload", [call.args, call.kwargs], limit)
            if error:
                raise error
        return call

    return catalog.consult(database, label.task, write)


def _scheduled(contract: KnownContract, call: Call, options: Mapping[str, Any]) -> Call:
    """A schedule that is stored outside the code may be of any age."""
    schedule = firing.get()
    if schedule is None or schedule.task != contract.task:
        # Django's admin runs a stored schedule by itself, with this header.
        name = (options.get("headers") or {}).get("periodic_task_name")
        if name is None or current_task:
            return call
        schedule = Firing(contract.task, str(name), in_code=False)
    if schedule.in_code:
        return call._replace(label=Label.read(contract.task, {VERSION: schedule.version}))
    return call._replace(label=contract.infer_version(call, schedule.name))


def _rebuild(catalog: Catalog, message: Any, call: Call, embed: Any, options: Mapping[str, Any]) -> Any:
    label = call.label
    headers = dict(message.headers)
    if label.version is not None or label.sensitive:
        headers.update(label.fields)
    event = message.sent_event
    hidden = label.sensitive.payload or label.sensitive.inherited or label.task in redaction.CARRIERS
    if hidden or options.get("argsrepr") is REPR_TO_COME or options.get("kwargsrepr") is REPR_TO_COME:
        shown = redaction.redact_labelled(label, call.args, call.kwargs, catalog.know)
        for header, text in zip(("argsrepr", "kwargsrepr"), represent(catalog.app, *shown), strict=True):
            # A caller's own repr is kept, unless it is empty: Celery would then fall back on the values.
            if not options.get(header) or options[header] is REPR_TO_COME:
                headers[header] = text
        event = event and {**event, "args": headers["argsrepr"], "kwargs": headers["kwargsrepr"]}
    if call.original is not None:
        embed = {**embed, ORIGINAL: call.original}
    return type(message)(headers, dict(message.properties), (call.args, call.kwargs, embed), event)
