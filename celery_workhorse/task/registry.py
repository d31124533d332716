"""What one app knows about contracts: those that its tasks declare, and a cache of the stored ones."""

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from celery_workhorse.contracts import stored_contract
from celery_workhorse.contracts.binding import Function, Parameters
from celery_workhorse.contracts.definition import is_size_limit
from celery_workhorse.contracts.errors import (
    ContractUnavailableError,
    ContractValidationError,
    MigrationError,
    SizeLimitError,
)
from celery_workhorse.contracts.headers import ContractHeaders
from celery_workhorse.contracts.redaction.calls import WRAPPER_TASKS
from celery_workhorse.contracts.resolved_contract import Limits, ResolvedContract
from celery_workhorse.contracts.sensitive import Sensitive
from celery_workhorse.contracts.sensitive_names import Names, names_matching
from celery_workhorse.contracts.stored_contract import Policy, StoredContract
from celery_workhorse.contracts.task_contract import TaskContract
from celery_workhorse.db import audit, contracts, settings
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.db.outages import retry_through_outage
from celery_workhorse.task.previous_names import names_of
from celery_workhorse.upstream import opt_in

T = TypeVar("T")

# The attribute of a task class that holds its ``TaskContract``.
DECLARED = "_declared_contract"

REFUSALS = (ContractUnavailableError, ContractValidationError, MigrationError, SizeLimitError)

# An enqueue verifies only its own task's selected version. That of an embedded signature is cached this long.
EMBEDDED_SECONDS = 5.0

# send_task accepts any name, so the cache needs a limit.
_MAX_SELECTIONS = 10_000


class Selection(NamedTuple):
    contract: ResolvedContract | None
    # The revision of the stored policy. None where nothing is stored: on another broker, or for a plain task.
    revision: int | None = None
    read_at: float = 0.0


def database_of(connection: Any) -> Database | None:
    transport = connection.transport
    return transport.database if transport.driver_type == "workhorse" else None


class ContractRegistry:
    def __init__(self, app: Any) -> None:
        self.app = app
        self._tasks: Mapping[str, Any] | None = None
        self._declared: dict[Any, TaskContract] = {}
        self._selections: dict[tuple[Database, str], Selection] = {}
        self._parameters: dict[str, Parameters | None] = {}
        # What task/tag_options.py has read for each task. None stands for any task that this process lacks.
        self.tagged_arguments: dict[str | None, Any] = {}
        # How many tasks the app had when this was made, and the sensitive keys under their previous names.
        self._renamed: tuple[int, dict[str, Sensitive]] = (0, {})

    @staticmethod
    def of(app: Any) -> "ContractRegistry":
        try:
            registry: ContractRegistry = app._workhorse_registry
        except AttributeError:
            registry = app._workhorse_registry = ContractRegistry(app)
        return registry

    @staticmethod
    def reset(app: Any) -> None:
        """Forget what is cached about an app that has been given another broker."""
        app._workhorse_registry = ContractRegistry(app)
        opt_in.reconsider(app)

    @functools.cached_property
    def limits(self) -> Limits:
        return Limits(self._limit("workhorse_max_payload_bytes"), self._limit("workhorse_max_result_bytes"))

    @functools.cached_property
    def by_name(self) -> Sensitive:
        """What ``workhorse_sensitive_keys`` hides in every task."""
        return Sensitive(names=settings.sensitive_keys(self.app.conf))

    @functools.cached_property
    def names(self) -> Names:
        return names_matching(self.by_name.names)

    def parameters_of(self, name: str) -> Parameters | None:
        """Those of the task's function, if this process has it."""
        try:
            return self._parameters[name]
        except KeyError:
            if name in WRAPPER_TASKS or (task := self.tasks.get(name)) is None:
                return None
        try:
            parameters = Function(task.run).parameters
        except (TypeError, ValueError):
            parameters = None
        return self._parameters.setdefault(name, parameters)

    def _limit(self, setting: str) -> int | None:
        limit: int | None = self.app.conf.get(setting)
        if limit is not None and not is_size_limit(limit):
            raise ConfigurationError(
                f"{setting} must be a whole number of bytes up to 64 MiB, not {limit!r}."
            )
        return limit

    @functools.cached_property
    def database(self) -> Database | None:
        """The database of the app's broker, or None on another broker."""
        return database_of(self.app.connection_for_write())

    @property
    def tasks(self) -> Mapping[str, Any]:
        if self._tasks is None and (self.app.finalized or self.app.autofinalize):
            # Cached, because Celery takes a lock at each read of app.tasks.
            self._tasks = self.app.tasks
        return {} if self._tasks is None else self._tasks

    def is_plain(self, name: str) -> bool:
        """Whether this process has the task, and it has no contract."""
        task = self.tasks.get(name)
        return task is not None and getattr(task, DECLARED, None) is None

    def declared(self, name: str) -> TaskContract | None:
        """The contract in the code, combined with the stored one if that is cached. Makes no query."""
        in_code: TaskContract | None = getattr(self.tasks.get(name), DECLARED, None)
        if in_code is None:
            return None
        if in_code not in self._declared:
            self._declared[in_code] = in_code.under(None, self.limits)
        return self._declared[in_code]

    def all_declared(self) -> list[TaskContract]:
        return [contract for name in sorted(self.tasks) if (contract := self.declared(name))]

    def resolve(self, contract_headers: ContractHeaders) -> ContractHeaders:
        """A received message's contract headers, completed from the app's code and settings."""
        return self.with_names(self.with_contract(contract_headers))

    def with_contract(self, contract_headers: ContractHeaders) -> ContractHeaders:
        contract = self.declared(contract_headers.task)
        return self.if_renamed(contract_headers) if contract is None else contract.as_sent(contract_headers)

    def with_names(self, contract_headers: ContractHeaders) -> ContractHeaders:
        """Adds the app's patterns, and the names of the arguments that they are matched against."""
        if contract_headers.positional_names is None and (names := self.parameters_of(contract_headers.task)):
            contract_headers = contract_headers.replace(argument_names=names)
        return contract_headers.with_sensitive(self.by_name)

    def if_renamed(self, contract_headers: ContractHeaders) -> ContractHeaders:
        """A call under a previous name has the secrets of the task that will run it."""
        sensitive = self.sensitive_by_previous_name().get(contract_headers.task)
        return contract_headers.with_sensitive(sensitive) if sensitive else contract_headers

    def sensitive_by_previous_name(self) -> dict[str, Sensitive]:
        if self._renamed[0] != (count := len(self.tasks)):
            secret = [one for one in self.all_declared() if one.sensitive]
            found = {name: one.sensitive for one in secret for name in names_of(self.tasks[one.task])}
            self._renamed = (count, found)
        return self._renamed[1]

    def selection(self, database: Database | None, name: str, max_age: float | None = None) -> Selection:
        if database is None or self.is_plain(name):
            return Selection(self.declared(name))
        cached = self._selections.get((database, name))
        if cached is None or (max_age is not None and time.monotonic() - cached.read_at > max_age):
            return self.refresh(database, name)
        if isinstance(cached.contract, TaskContract) or self.declared(name) is None:
            return cached
        # The task was imported after its first use by name.
        del self._selections[database, name]
        return self.refresh(database, name)

    def refresh(self, database: Database, name: str) -> Selection:
        policy = retry_through_outage(lambda: self._load(database, name), database.outage_seconds)
        return self._cache_selection(database, name, policy)

    def _load(self, database: Database, name: str) -> Policy | None:
        in_code = getattr(self.tasks.get(name), DECLARED, None)
        if in_code is None:
            return contracts.read(database, name)
        declared = in_code.as_policy()
        if (database, name) in self._selections:
            # Only read. A sync here would undo an operator's rollback at the next enqueue.
            stored = contracts.read(database, name)
            if stored is not None and declared.documents.keys() <= stored.documents.keys():
                stored_contract.check_against(stored, declared)
                return stored
        contracts.store_previous_names(database, name, names_of(self.tasks[name]))
        return contracts.sync(database, declared)

    def _cache_selection(self, database: Database, name: str, policy: Policy | None) -> Selection:
        cached = self._selections.get((database, name))
        revision = policy.revision if policy else 0
        in_code = getattr(self.tasks.get(name), DECLARED, None)
        if cached is not None and cached.revision == revision:
            contract = cached.contract
        elif in_code is not None:
            contract = self._declared[in_code] = in_code.under(policy, self.limits)
        else:
            contract = None if policy is None else StoredContract(policy, self.limits)
        if len(self._selections) >= _MAX_SELECTIONS:
            kept = list(self._selections.items())
            self._selections = {key: selection for key, selection in kept if selection.contract}
        selection = self._selections[database, name] = Selection(contract, revision, time.monotonic())
        return selection

    def check_against_selected(
        self,
        database: Database | None,
        name: str,
        check: Callable[[ResolvedContract | None], T],
        max_age: float | None = None,
    ) -> tuple[T, int | None]:
        """Call ``check`` with the selected contract. Returns its result and the revision of the policy.

        If it refuses and the cached policy turns out to be stale, it is called again with the new one.
        """
        selection = self.selection(database, name, max_age)
        try:
            return check(selection.contract), selection.revision
        except REFUSALS:
            if database is None or selection.revision is None:
                raise
            fresh = self.refresh(database, name)
            if fresh.revision == selection.revision:
                raise
        return check(fresh.contract), fresh.revision

    def sync(self, actor: str) -> list[Policy]:
        if self.database is None:
            raise ConfigurationError(
                "Contracts are stored only on a workhorse:// broker, and this app has another."
            )
        declared = [
            getattr(self.tasks[contract.task], DECLARED).as_policy() for contract in self.all_declared()
        ]
        # All are compared first, so that a conflict does not leave only some of them deployed.
        for policy in declared:
            if stored := contracts.read(self.database, policy.task):
                stored_contract.check_against(stored, policy)
        synced = [contracts.sync(self.database, policy, actor=actor) for policy in declared]
        for policy in synced:
            contracts.store_previous_names(self.database, policy.task, names_of(self.tasks[policy.task]))
            self._cache_selection(self.database, policy.task, policy)
        return synced


def sync_contracts(app: Any) -> None:
    """Store the contracts of the app's tasks, and make each one's ``current`` the deployed version."""
    app.loader.import_default_modules()
    ContractRegistry.of(app).sync(audit.local_actor())
