"""What a new message says about its secrets: in its contract headers, its reprs and its event."""

from collections.abc import Mapping
from typing import Any

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.headers import (
    ARGUMENT_NAMES,
    ContractHeaders,
)
from celery_workhorse.contracts.redaction.calls import (
    WRAPPER_TASKS,
    for_own_arguments,
    named_secrets,
    redact_with_headers,
)
from celery_workhorse.contracts.redaction.secrets import NO_SECRETS, Secrets
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.contracts.sensitive import NOTHING
from celery_workhorse.message import is_plain_data
from celery_workhorse.task import reprs
from celery_workhorse.task.call_secrets import secrets_of
from celery_workhorse.task.registry import ContractRegistry, database_of
from celery_workhorse.upstream.running import running_task
from celery_workhorse.upstream.sending import content_type_of


def hides_the_body(serializer: str, producer: Any) -> bool:
    """An app's own serializer may encrypt, and our broker would keep the reprs beside the body for weeks."""
    content_type = content_type_of(serializer)
    is_celerys = is_plain_data(content_type) or content_type == "application/x-python-serialize"
    return not is_celerys and database_of(producer.connection) is not None


def headers_with_secrets(registry: ContractRegistry, running: Secrets, call: Call) -> ContractHeaders:
    """Its headers, with what a reader cannot know: the app's own patterns, and its sender's secrets."""
    headers = call.contract_headers
    if named_secrets(registry.with_names(headers), call.args, call.kwargs, registry.resolve):
        headers = headers.with_sensitive(registry.by_name)
    if running is not NO_SECRETS:
        passed = running.passed_to(registry.with_names(headers), call.args, call.kwargs, registry.resolve)
        headers = headers.with_sensitive(passed)
    return headers


def with_passed_secrets(
    registry: ContractRegistry,
    running: Secrets,
    signature: signatures.Signature,
    supplied: signatures.Supplied,
) -> signatures.Signature:
    if running is NO_SECRETS:
        return signature
    call = signatures.call_of(signature)
    own = for_own_arguments(registry.with_names(call.contract_headers), len(call.args), supplied)
    if supplied is None:
        own = own.replace(argument_names=())
    passed = running.passed_to(own, call.args, call.kwargs, registry.resolve)
    if passed == NOTHING:
        return signature
    return signatures.with_headers(signature, call.contract_headers.with_sensitive(passed))


def redacted_message(
    registry: ContractRegistry,
    message: Any,
    call: Call,
    body: Any,
    options: Mapping[str, Any],
    is_opaque: bool,
) -> Any:
    contract_headers, headers = call.contract_headers, dict(message.headers)
    if contract_headers.are_worth_sending:
        headers.update(contract_headers.fields)
    name, seen = contract_headers.task, registry.with_names(contract_headers)
    if name in signatures.MAPS:
        seen = seen.replace(argument_names=registry.parameters_of(signatures.map_target(call.kwargs)["task"]))
    if seen.argument_names and (call.args or name in signatures.MAPS):
        headers[ARGUMENT_NAMES] = ",".join(seen.argument_names)
    shown = None
    if (
        seen.sensitive.payload
        or seen.sensitive.inherited
        or name in WRAPPER_TASKS
        or any(options.get(field) is reprs.PLACEHOLDER for field in reprs.FIELDS)
        or named_secrets(seen, call.args, call.kwargs)
    ):
        shown = redact_with_headers(seen, call.args, call.kwargs, registry.resolve)
    if is_opaque or _is_retry_of_hidden_call(message, options):
        headers.update(reprs.BLANK)
    else:
        headers.update(reprs.for_sending(registry.app, message, options, shown))
    event = message.sent_event
    event = event and {**event, "args": headers.get("argsrepr"), "kwargs": headers.get("kwargsrepr")}
    return type(message)(headers, dict(message.properties), body, event)


def _is_retry_of_hidden_call(message: Any, options: Mapping[str, Any]) -> bool:
    """Celery gives a retry its usual reprs, whatever the first call had."""
    task = running_task() if message.headers["retries"] else None
    if task is None or task.request.id != message.headers["id"]:
        return False
    has_new = any(options.get(field) not in (None, reprs.PLACEHOLDER) for field in reprs.FIELDS)
    return not has_new and secrets_of(task.app, task.request).hides_arguments
