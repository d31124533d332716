"""Calls with an argument that does not exist yet, such as the result of a chain's earlier step."""

from collections.abc import Callable, Collection
from typing import Any, NoReturn

from celery_workhorse.contracts.binding import Payload
from celery_workhorse.contracts.errors import MigrationError, VersionName, WorkhorseError
from celery_workhorse.contracts.headers import ContractHeaders
from celery_workhorse.contracts.json_values import MAX_DEPTH
from celery_workhorse.contracts.resolved_contract import VersionSpec
from celery_workhorse.contracts.task_contract import TaskContract


class ValueNeeded(BaseException):
    """A step has used a ``PendingValue``. It is no ``Exception``, so that the step cannot catch it."""


class PendingValue:
    """Stands for the missing argument. A step may move it, but not look at it."""

    def _refuse(self, *_: object) -> NoReturn:
        raise ValueNeeded

    # Any other use raises a TypeError.
    __bool__ = __eq__ = __hash__ = __format__ = __repr__ = __getattribute__ = _refuse


def holds_pending(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind in (dict, list, tuple) and depth <= MAX_DEPTH:
        return any(holds_pending(item, depth + 1) for item in (value.values() if kind is dict else value))
    return kind is PendingValue


class PartialContract(TaskContract):
    """Runs a worker's own checks and steps on such a call. Raises ``ValueNeeded`` if it cannot tell."""

    def __init__(self, contract: TaskContract) -> None:
        vars(self).update(vars(contract))

    def payload_error(
        self, spec: VersionSpec, payload: Payload, pending: Collection[str] = ()
    ) -> WorkhorseError | None:
        unknown: Payload = {name: [] for name, value in payload.items() if holds_pending(value)}
        return super().payload_error(spec, {**payload, **unknown}, {*pending, *unknown})

    def _run(
        self,
        step: Callable[[Any], Any],
        value: Any,
        start: VersionName,
        end: VersionName,
        headers: ContractHeaders,
    ) -> Any:
        try:
            return step(value)
        except Exception as error:
            # Code written in C refuses the value by its type, without calling any of its methods.
            if isinstance(error, TypeError) or PendingValue.__name__ in str(error):
                raise ValueNeeded from None
            reason = f"It raised {type(error).__name__}."
        raise MigrationError(self.task, start, end, reason)
