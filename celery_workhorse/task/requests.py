"""What a task's request says about its contract, and what of it may be shown."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from celery_workhorse.contracts import redaction
from celery_workhorse.contracts.errors import ContractValidationError
from celery_workhorse.contracts.headers import LABEL, ORIGINAL, VERSION, Label
from celery_workhorse.contracts.redaction import Shown
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.contracts.sensitive import NOTHING, Sensitive
from celery_workhorse.contracts.task_contract import Accepted, DeclaredContract
from celery_workhorse.task.registry import Catalog

# The fields that this package adds to a request.
FIELDS = (ORIGINAL, "workhorse_attempt", "workhorse_mapping", "workhorse_measured", "workhorse_redacted")


@dataclasses.dataclass(repr=False, slots=True)
class Attempt:
    """One run of a contracted task. The request's own ``args`` and ``kwargs`` are the migrated ones."""

    contract: DeclaredContract
    # As the message holds it. Nothing changes it, so a retry can send it again.
    call: Call
    accepted: Accepted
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
    attempt: Attempt | None = request.workhorse_attempt
    if attempt is not None:
        return attempt.call
    original = getattr(request, ORIGINAL) or (request.headers or {}).get(ORIGINAL)
    return Call(Label.read(name, fields_of(request)), request.args or (), request.kwargs or {}, original)


def sensitive_of(app: Any, request: Any) -> Sensitive | None:
    """None if the request has nothing to do with contracts."""
    attempt: Attempt | None = getattr(request, "workhorse_attempt", None)
    if attempt is not None:
        return attempt.call.label.sensitive
    name = getattr(request, "task", None)
    if not isinstance(name, str):
        return None
    catalog, fields = Catalog.of(app), fields_of(request)
    contract = catalog.declared(name)
    if contract is None and LABEL not in fields and name not in redaction.CARRIERS:
        return None
    try:
        label = catalog.know(Label.read(name, fields))
        keys = redaction.result_keys(label, getattr(request, "kwargs", None) or {}, catalog.know)
    except ContractValidationError:
        return contract.sensitive if contract else NOTHING
    return label.sensitive | Sensitive(result=keys)


def shown_call(app: Any, request: Any) -> Shown:
    attempt: Attempt | None = getattr(request, "workhorse_attempt", None)
    args, kwargs = getattr(request, "args", None) or (), getattr(request, "kwargs", None) or {}
    if attempt is not None:
        return Shown(
            *attempt.call.label.sensitive.redact_call(attempt.contract.function.parameters, args, kwargs)
        )
    # To fail the rest of a chain, Celery makes requests of its signatures, which may still lack arguments.
    supplied = 0 if getattr(request, "immutable", True) else None
    return redaction.redact_call(
        request.task, fields_of(request), args, kwargs, Catalog.of(app).know, supplied
    )
