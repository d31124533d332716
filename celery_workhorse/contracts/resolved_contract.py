"""What a process knows of a task's versions, from its code or from the stored documents."""

import abc
import dataclasses
import json
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from celery_workhorse.contracts.binding import BindingError, Parameters, Payload, bind
from celery_workhorse.contracts.errors import (
    ContractUnavailableError,
    ContractValidationError,
    Kind,
    SizeLimitError,
    VersionName,
    WorkhorseError,
)
from celery_workhorse.contracts.headers import VERSION, ContractHeaders
from celery_workhorse.contracts.json_values import DEFAULT_MAX_BYTES, NotJSON, TooLarge, view_within
from celery_workhorse.contracts.schemas.compiled import CompiledSchema, Violation
from celery_workhorse.contracts.schemas.keywords import IN_PLACE
from celery_workhorse.contracts.sensitive import Sensitive

logger = logging.getLogger("celery_workhorse.contracts")


class Limits(NamedTuple):
    """The app's settings."""

    payload: int | None = None
    result: int | None = None


class Call(NamedTuple):
    """A call as a message holds it."""

    contract_headers: ContractHeaders
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    original: Any = None
    # The ciphertexts of the values that are encrypted. Such a call can only be decrypted or passed on.
    encrypted: Any = None


@dataclasses.dataclass(frozen=True)
class VersionSpec:
    """The part of a version that is data."""

    name: VersionName
    payload: CompiledSchema
    result: CompiledSchema
    parameters: Parameters | None
    max_payload_bytes: int | None
    max_result_bytes: int | None

    @property
    def names(self) -> set[str]:
        """The arguments that the version mentions, as parameters or anywhere at the top of its schema."""
        found = {name.removeprefix("*") for name in self.parameters or ()}
        for schema in self.payload.applied([self.payload.document], IN_PLACE - {"not"}):
            found.update(schema.get("properties", ()), schema.get("required", ()))
        return found


class ResolvedContract(abc.ABC):
    def __init__(
        self,
        task: str,
        specs: Sequence[VersionSpec],
        sensitive: Sensitive,
        *,
        default: VersionName,
        enforce: bool,
        limits: Limits,
    ) -> None:
        self.task = task
        self.specs = {spec.name: spec for spec in specs}
        self.names = list(self.specs)
        self.sensitive = sensitive
        # The shape of a call that does not say which it has.
        self.default = default
        self.enforce = enforce
        self.limits = limits
        numbered = all(isinstance(name, int) for name in self.names)
        self.version_headers = {
            spec.name: ContractHeaders(
                task, spec.name, spec.parameters, () if numbered else (*self.names[:index],), sensitive
            )
            for index, spec in enumerate(specs)
        }

    def complete(self, headers: ContractHeaders) -> ContractHeaders:
        """The label with a version, and with all that is known here about it."""
        known = self.version_headers.get(self.default if headers.version is None else headers.version)
        if known is None:
            return headers.with_sensitive(self.sensitive)
        if known is headers:
            return headers
        if headers.parameters is not None and headers.parameters != known.parameters:
            known = known.replace(parameters=headers.parameters)
        if headers.result_version is not None:
            known = known.replace(result_version=headers.result_version)
        return known.with_sensitive(headers.sensitive)

    @abc.abstractmethod
    def write(self, call: Call) -> Call:
        """Check a new call, and give it as its message is to hold it."""

    @abc.abstractmethod
    def readings(self, call: Call) -> dict[VersionName, Any]:
        """For each version that a call fits, a value that is equal where the outcome would be the same."""

    def infer_version(self, call: Call, schedule: str) -> ContractHeaders:
        """The version of a schedule that was stored without one."""
        readings = self.readings(call)
        if not readings:
            # Checking it as the default version gives the error.
            return call.contract_headers
        oldest, *others = readings
        if any(readings[name] != readings[oldest] for name in others):
            reason = (
                f"the schedule {schedule!r} does not say its version, fits {list(readings)}, and does not "
                "mean the same in each. Add the one that it was written for to its headers, as in "
                + json.dumps({VERSION: oldest})
            )
            self.refuse(ContractValidationError(self.task, None, "payload", "", reason))
        return call.contract_headers.replace(version=oldest)

    def check_partial(self, call: Call, supplied: int) -> None:
        """Check a signature as far as can be before ``supplied`` arguments are put in front of its own."""
        headers = self.complete(call.contract_headers)
        spec = self.spec_of(headers)
        if spec is None:
            return
        payload = self.bind(headers, [*[None] * supplied, *call.args], call.kwargs)
        if payload is not None:
            pending = [name.removeprefix("*") for name in (headers.parameters or ())[:supplied]]
            self.refuse(self.payload_error(spec, payload, pending))

    def spec_of(self, headers: ContractHeaders) -> VersionSpec | None:
        """None for a signature that newer code has made and checked: it is passed on as it is."""
        assert headers.version is not None
        if headers.version in self.specs:
            return self.specs[headers.version]
        if headers.parameters is not None and self.is_newer(headers):
            return None
        raise self.unavailable(headers.version)

    def unavailable(self, version: VersionName, advice: str = "") -> ContractUnavailableError:
        return ContractUnavailableError(
            self.task, version, f"The versions here are {self.names}. {advice}".strip()
        )

    def is_newer(self, headers: ContractHeaders) -> bool | None:
        """For a version that is not known here. None if it cannot be told from a retired one."""
        last = self.names[-1]
        if last in headers.earlier:
            return True
        if isinstance(headers.version, int):
            if any(isinstance(name, int) and name > headers.version for name in self.names):
                return False
            if isinstance(last, int):
                return True
        return None

    def bind(
        self, headers: ContractHeaders, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Payload | None:
        """None if the arguments do not bind and the contract is not enforced."""
        try:
            return bind(headers.parameters, args, kwargs)
        except BindingError as error:
            reason = str(error)
        self.refuse(ContractValidationError(self.task, headers.version, "payload", "", reason))
        return None

    def payload_error(
        self, spec: VersionSpec, payload: Payload, pending: Collection[str] = ()
    ) -> WorkhorseError | None:
        """``pending`` names arguments whose values are not to be judged."""
        if pending:
            payload = {name: value for name, value in payload.items() if name not in pending}
        limit = spec.max_payload_bytes or self.limits.payload
        return self._error(spec.name, "payload", spec.payload, payload, limit, pending)

    def result_error(self, spec: VersionSpec, result: Any) -> WorkhorseError | None:
        limit = spec.max_result_bytes or self.limits.result
        return self._error(spec.name, "result", spec.result, result, limit, ())

    def _error(
        self,
        version: VersionName,
        kind: Kind,
        schema: CompiledSchema,
        value: Any,
        limit: int | None,
        pending: Collection[str],
    ) -> WorkhorseError | None:
        # Returned, not raised, so that no error which saw the value becomes its context.
        limit = limit or DEFAULT_MAX_BYTES
        try:
            view = view_within(value, limit)
        except TooLarge as error:
            return SizeLimitError(self.task, kind, error.size, limit)
        except NotJSON as error:
            violation: Violation | None = Violation("", str(error))
        else:
            violation = schema.certain_violation(view, pending) if pending else schema.violation(view)
        return None if violation is None else ContractValidationError(self.task, version, kind, *violation)

    def refuse(self, error: WorkhorseError | None) -> None:
        if error is None:
            return
        if self.enforce:
            raise error
        logger.warning("Let through, because the contract is not enforced: %s", error)
