"""What a process knows of a task's versions, from its code or from the stored documents."""

import abc
import dataclasses
import json
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from celery_workhorse.contracts.binding import Parameters, Payload, Unbindable, bind
from celery_workhorse.contracts.errors import (
    ContractUnavailableError,
    ContractValidationError,
    Kind,
    SizeLimitError,
    VersionName,
    WorkhorseError,
)
from celery_workhorse.contracts.headers import VERSION, Label
from celery_workhorse.contracts.json_values import DEFAULT_MAX_BYTES, NotJSON, TooLarge, view_within
from celery_workhorse.contracts.schema import Schema, Violation
from celery_workhorse.contracts.sensitive import Sensitive

logger = logging.getLogger("celery_workhorse.contracts")


class Limits(NamedTuple):
    """The app's settings."""

    payload: int | None = None
    result: int | None = None


class Call(NamedTuple):
    """A call as a message holds it."""

    label: Label
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    original: Any = None


@dataclasses.dataclass(frozen=True)
class Shape:
    """The part of a version that is data."""

    name: VersionName
    payload: Schema
    result: Schema
    parameters: Parameters | None
    max_payload_bytes: int | None
    max_result_bytes: int | None


class KnownContract(abc.ABC):
    def __init__(
        self,
        task: str,
        shapes: Sequence[Shape],
        sensitive: Sensitive,
        *,
        default: VersionName,
        enforce: bool,
        limits: Limits,
    ) -> None:
        self.task = task
        self.shapes = {shape.name: shape for shape in shapes}
        self.names = list(self.shapes)
        self.sensitive = sensitive
        # The shape of a call that does not say which it has.
        self.default = default
        self.enforce = enforce
        self.limits = limits
        numbered = all(isinstance(name, int) for name in self.names)
        self.labels = {
            shape.name: Label(
                task, shape.name, shape.parameters, () if numbered else (*self.names[:index],), sensitive
            )
            for index, shape in enumerate(shapes)
        }

    def complete(self, label: Label) -> Label:
        """The label with a version, and with all that is known here about it."""
        known = self.labels.get(self.default if label.version is None else label.version)
        if known is None:
            return label.hiding(self.sensitive)
        if known is label:
            return label
        if label.parameters is not None and label.parameters != known.parameters:
            known = known.but(parameters=label.parameters)
        if label.result_version is not None:
            known = known.but(result_version=label.result_version)
        return known.hiding(label.sensitive)

    @abc.abstractmethod
    def write(self, call: Call) -> Call:
        """Check a new call, and give it as its message is to hold it."""

    @abc.abstractmethod
    def readings(self, call: Call) -> dict[VersionName, Any]:
        """For each version that a call fits, a value that is equal where the outcome would be the same."""

    def infer_version(self, call: Call, schedule: str) -> Label:
        """The version of a schedule that was stored without one."""
        readings = self.readings(call)
        if not readings:
            # Checking it as the default version gives the error.
            return call.label
        oldest, *others = readings
        if any(readings[name] != readings[oldest] for name in others):
            reason = (
                f"the schedule {schedule!r} does not say its version, fits {list(readings)}, and does not "
                "mean the same in each. Add the one that it was written for to its headers, as in "
                + json.dumps({VERSION: oldest})
            )
            self.refuse(ContractValidationError(self.task, None, "payload", "", reason))
        return call.label.but(version=oldest)

    def check_partial(self, call: Call, supplied: int) -> None:
        """Check a signature as far as can be before ``supplied`` arguments are put in front of its own."""
        label = self.complete(call.label)
        shape = self.shape_of(label)
        if shape is None:
            return
        payload = self.bind(label, [*[None] * supplied, *call.args], call.kwargs)
        if payload is not None:
            pending = [name.removeprefix("*") for name in (label.parameters or ())[:supplied]]
            self.refuse(self.payload_error(shape, payload, pending))

    def shape_of(self, label: Label) -> Shape | None:
        """None for a signature that newer code has made and checked: it is passed on as it is."""
        assert label.version is not None
        if label.version in self.shapes:
            return self.shapes[label.version]
        if label.parameters is not None and self.is_newer(label):
            return None
        raise self.unavailable(label.version)

    def unavailable(self, version: VersionName, advice: str = "") -> ContractUnavailableError:
        return ContractUnavailableError(
            self.task, version, f"The versions here are {self.names}. {advice}".strip()
        )

    def is_newer(self, label: Label) -> bool | None:
        """For a version that is not known here. None if it cannot be told from a retired one."""
        last = self.names[-1]
        if last in label.earlier:
            return True
        if isinstance(label.version, int):
            if any(isinstance(name, int) and name > label.version for name in self.names):
                return False
            if isinstance(last, int):
                return True
        return None

    def bind(self, label: Label, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Payload | None:
        """None if the arguments do not bind and the contract is not enforced."""
        try:
            return bind(label.parameters, args, kwargs)
        except Unbindable as error:
            reason = str(error)
        self.refuse(ContractValidationError(self.task, label.version, "payload", "", reason))
        return None

    def payload_error(
        self, shape: Shape, payload: Payload, pending: Collection[str] = ()
    ) -> WorkhorseError | None:
        """``pending`` names arguments whose values are not to be judged."""
        if pending:
            payload = {name: value for name, value in payload.items() if name not in pending}
        limit = shape.max_payload_bytes or self.limits.payload
        return self._error(shape.name, "payload", shape.payload, payload, limit, pending)

    def result_error(self, shape: Shape, result: Any) -> WorkhorseError | None:
        limit = shape.max_result_bytes or self.limits.result
        return self._error(shape.name, "result", shape.result, result, limit, ())

    def _error(
        self,
        version: VersionName,
        kind: Kind,
        schema: Schema,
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
