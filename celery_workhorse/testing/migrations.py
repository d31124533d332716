"""``check_migrations``: payloads that old versions allow, through today's migrations."""

from typing import Any

from celery import Task

from celery_workhorse.contracts.errors import VersionName, WorkhorseError
from celery_workhorse.contracts.headers import ContractHeaders
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.contracts.task_contract import TaskContract
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.task.registry import ContractRegistry

try:
    import hypothesis

    from celery_workhorse.contracts.generated_payloads import payloads, settings
except ModuleNotFoundError as error:
    raise ConfigurationError(
        f"check_migrations needs {error.name}. Install celery-workhorse with its `testing` extra."
    ) from None


def check_migrations(task: Any, *, examples: int = 100) -> None:
    """Raise ``AssertionError`` if a payload that an old version allows does not reach the last version.

    It generates the same payloads on every run, needs no database, and never calls the task's function.

    Payloads are plain JSON, so a date is a string, and they have only the keys that the schema or
    ``parameters`` names. For a very large schema, deeply nested optional keys are left out, and a schema with
    many conditions can take minutes.
    """
    __tracebackhide__ = True
    if not isinstance(task, Task):
        raise ConfigurationError(f"check_migrations takes the task itself, not {task!r}.")
    declared = ContractRegistry.of(task.app).declared(task.name)
    if declared is None:
        raise ConfigurationError(f"{task.name} has no contract, so it has no migrations to check.")
    contract = declared.under(None, declared.limits)
    contract.enforce = True
    for version in contract.names[:-1]:
        _check(contract, version, examples)


def _check(contract: TaskContract, version: VersionName, examples: int) -> None:
    __tracebackhide__ = True
    spec = contract.specs[version]

    @settings(examples)
    @hypothesis.given(payloads(spec).filter(lambda payload: not contract.payload_error(spec, payload)))
    def migrates(payload: dict[str, Any]) -> None:
        __tracebackhide__ = True
        try:
            contract.accept(Call(ContractHeaders(contract.task, version), (), payload))
        except WorkhorseError as error:
            raise AssertionError(f"Version {version} allows the payload {payload!r}. {error}") from error

    try:
        migrates()
    except (hypothesis.errors.InvalidArgument, hypothesis.errors.Unsatisfiable) as error:
        raise AssertionError(
            f"No payload could be generated for version {version} of {contract.task}, so nothing was checked."
        ) from error
