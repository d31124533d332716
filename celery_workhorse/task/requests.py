"""What a task's request says about its contract, and what of it may be shown."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from celery_workhorse.contracts.errors import ContractValidationError
from celery_workhorse.contracts.headers import LABEL, ORIGINAL, VERSION, ContractHeaders
from celery_workhorse.contracts.redaction.calls import (
    WRAPPER_TASKS,
    RedactedCall,
    redact_call,
    redact_with_headers,
    result_keys,
)
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.contracts.sensitive import NOTHING, Sensitive
from celery_workhorse.contracts.task_contract import MigratedCall, TaskContract
from celery_workhorse.task.registry import ContractRegistry


@dataclasses.dataclass(repr=False, slots=True)
class ContractCall:
    """One run of a contracted task. The request's own ``args`` and ``kwargs`` are the migrated ones."""

    contract: TaskContract
    # As the message holds it. Nothing changes it, so a retry can send it again.
    call: Call
    accepted: MigratedCall
    is_eager: bool = False
    # True between ``before_start`` and the call that follows it; any other call is a direct one.
    due: bool = False
    # What ``retry`` returned, if the handler has called it.
    retry: BaseException | None = None


def fields_of(request: Any) -> Mapping[str, Any]:
    """Celery makes each header a field of the request, except in eager mode."""
    own: Mapping[str, Any] = getattr(request, "__dict__", {})
    if LABEL in own or VERSION in own:
        return own
    headers = own.get("headers")
    return headers if isinstance(headers, dict) else {}


def call_of(name: str, request: Any) -> Call:
    attempt: ContractCall | None = request.workhorse_attempt
    if attempt is not None:
        return attempt.call
    original = getattr(request, ORIGINAL) or (request.headers or {}).get(ORIGINAL)
    return Call(
        ContractHeaders.read(name, fields_of(request)),
        request.args or (),
        request.kwargs or {},
        original,
        request.contract_encrypted,
    )


def sensitive_of(app: Any, request: Any) -> Sensitive | None:
    """None if the request has nothing to do with contracts."""
    attempt: ContractCall | None = getattr(request, "workhorse_attempt", None)
    if attempt is not None:
        return attempt.call.contract_headers.sensitive
    name = getattr(request, "task", None)
    if not isinstance(name, str):
        return None
    registry, fields = ContractRegistry.of(app), fields_of(request)
    contract = registry.declared(name)
    if contract is None and LABEL not in fields and name not in WRAPPER_TASKS:
        return None
    try:
        contract_headers = registry.with_contract(ContractHeaders.read(name, fields))
        keys = result_keys(contract_headers, getattr(request, "kwargs", None) or {}, registry.resolve)
    except ContractValidationError:
        return contract.sensitive if contract else NOTHING
    return contract_headers.sensitive | Sensitive(result=keys)


def redacted_call(app: Any, request: Any) -> RedactedCall:
    attempt: ContractCall | None = getattr(request, "workhorse_attempt", None)
    args, kwargs = getattr(request, "args", None) or (), getattr(request, "kwargs", None) or {}
    if attempt is not None:
        migrated = attempt.call.contract_headers.replace(
            parameters=attempt.contract.function.parameters, argument_names=None
        )
        return redact_with_headers(ContractRegistry.of(app).with_names(migrated), args, kwargs)
    # To fail the rest of a chain, Celery makes requests of its signatures, which may still lack arguments.
    supplied = 0 if getattr(request, "immutable", True) else None
    return redact_call(
        request.task, fields_of(request), args, kwargs, ContractRegistry.of(app).resolve, supplied
    )
