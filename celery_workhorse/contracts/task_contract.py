"""A contract together with its task's function: writes calls, migrates them, and converts results."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from celery_workhorse.contracts import misspelling
from celery_workhorse.contracts.binding import BindingError, Function, Parameters, Payload, bind
from celery_workhorse.contracts.definition import Contract, Version, unchanged
from celery_workhorse.contracts.errors import (
    ContractDefinitionError,
    ContractValidationError,
    MigrationError,
    VersionName,
    WorkhorseError,
    redact_error,
)
from celery_workhorse.contracts.headers import ContractHeaders, version_name
from celery_workhorse.contracts.json_values import copy_containers
from celery_workhorse.contracts.resolved_contract import Call, Limits, ResolvedContract, VersionSpec
from celery_workhorse.contracts.sensitive import NOTHING, Sensitive
from celery_workhorse.contracts.stored_contract import Policy, document_of
from celery_workhorse.contracts.task_models import TaskModels


class MigratedCall(NamedTuple):
    """A call in the last version's shape, ready for the function."""

    args: list[Any]
    kwargs: Payload
    # The version whose result the caller expects.
    result_version: VersionName


class TaskContract(ResolvedContract):
    """``policy`` adds what is stored. ``typing`` is Celery's option: check calls against the function."""

    def __init__(
        self,
        task: str,
        contract: Contract,
        function: Function,
        *,
        limits: Limits = Limits(),  # noqa: B008
        typing: bool = True,
        policy: Policy | None = None,
        models: TaskModels | None = None,
    ) -> None:
        self.contract = contract
        self._undecorated = function
        stated = contract.versions[-1].parameters
        if stated is not None and (function.passes_through or not typing):
            function = function.called_with(stated)
        self.function = function
        self.typing = typing
        self.policy = policy
        self.versions = {version.name: version for version in contract.versions}
        self.last = contract.versions[-1].name
        self.models = models or TaskModels(contract)
        self._marked = self.models.sensitive
        specs = [self._spec(version) for version in contract.versions]
        if (
            self._marked.payload
            and function.passes_through
            and specs[-1].parameters == self._undecorated.parameters
        ):
            # Behind a decorator that hides the real names, any positional argument could be a marked one.
            self._marked |= Sensitive(frozenset(_plain(self._undecorated.parameters)))
        sensitive = self._marked | (policy.sensitive if policy else NOTHING)
        super().__init__(task, specs, sensitive, default=self.last, enforce=contract.enforce, limits=limits)
        self._keys = {
            spec.name: {*spec.payload.names_under("properties"), *_plain(spec.parameters)} for spec in specs
        }
        self._nameable = function.names.union(*self._keys.values())
        self.selected = self._select()
        self._check_fit(specs[-1])

    def under(self, policy: Policy | None, limits: Limits) -> "TaskContract":
        return TaskContract(
            self.task,
            self.contract,
            self._undecorated,
            limits=limits,
            typing=self.typing,
            policy=policy,
            models=self.models,
        )

    def _stated_parameters(self, version: Version) -> Parameters | None:
        if version.parameters is None and version.name == self.last:
            return self.function.parameters
        return version.parameters

    def _spec(self, version: Version) -> VersionSpec:
        parameters = self._stated_parameters(version)
        if parameters is None:
            stored = self.policy.documents.get(version.name) if self.policy else None
            parameters = tuple(stored["parameters"]) if stored and stored["parameters"] is not None else None
        if parameters is None:
            names = version.payload.names_under("properties")
            parameters = names if names and not any(name.startswith("*") for name in names) else None
        limits = (version.max_payload_bytes, version.max_result_bytes)
        return VersionSpec(version.name, version.payload, version.result, parameters, *limits)

    def _select(self) -> VersionName:
        pinned = self.policy.pinned if self.policy else None
        if pinned is None:
            return self.contract.current
        # A pin is a ceiling, so code that does not reach it yet writes what it would have written.
        if pinned not in self.specs and not self.is_retired(pinned):
            return self.contract.current
        return pinned

    def is_retired(self, version: VersionName | None) -> bool:
        order = list(self.policy.documents) if self.policy else []
        return version in order and self.last in order[order.index(version) :]

    def is_newer(self, headers: ContractHeaders) -> bool | None:
        newer = super().is_newer(headers)
        return False if newer is None and self.is_retired(headers.version) else newer

    def _check_fit(self, spec: VersionSpec) -> None:
        start = f"Version {spec.name} of {self.task}, the last, does not fit the task's function:"
        for name in (*spec.payload.names_under("required"), *_plain(spec.parameters)):
            if not self.function.takes(name):
                raise ContractDefinitionError(f"{start} it has {name!r}, which the function does not take.")
        for name in sorted(self.function.required):
            if self.typing and spec.payload.forbids_key(name):
                raise ContractDefinitionError(f"{start} it forbids {name!r}, which the function needs.")

    def check_sensitive_keys(self) -> None:
        payload = {
            name: misspelling.top_names(spec.payload).union(
                _plain(spec.parameters), self.function.names if name == self.last else ()
            )
            for name, spec in self.specs.items()
        }
        result = {name: misspelling.top_names(spec.result) for name, spec in self.specs.items()}
        misspelling.check_keys(self.task, self.contract, "payload", payload, self._marked.payload)
        misspelling.check_keys(self.task, self.contract, "result", result, self._marked.result)

    def as_policy(self) -> Policy:
        """What this code would store."""
        documents = {
            name: document_of(
                version,
                self.specs[name].parameters,
                inferred=self._stated_parameters(version) is None,
                enforce=self.enforce,
            )
            for name, version in self.versions.items()
        }
        return Policy(self.task, documents, self.contract.current, self._marked)

    def payload_error(
        self, spec: VersionSpec, payload: Payload, pending: Collection[str] = ()
    ) -> WorkhorseError | None:
        error = super().payload_error(spec, payload, pending)
        if isinstance(error, ContractValidationError):
            spelled = self.models.as_schema_spells(spec.name, payload)
            error = error if spelled is payload else super().payload_error(spec, spelled, pending)
        if error is None and self.typing and spec.name == self.last:
            reason = self.function.call_problem(payload, self._nameable, pending)
            if reason:
                return ContractValidationError(self.task, spec.name, "payload", "", reason)
        return error

    def can_name(self, argument: str) -> bool:
        """Whether an error may quote this key of a payload. One that the code does not mention is data."""
        return argument in self._nameable

    def fits(self, version: VersionName, names: Sequence[str], value: Any) -> bool:
        """Whether the schema allows the value for an argument of one of the names."""
        for name in names:
            key = name.removeprefix("*")
            payload = {key: value if key == name else [value]}
            others = set(self.specs[version].payload.names_under("required")) - {key}
            if super().payload_error(self.specs[version], payload, others) is None:
                return True
        return False

    def write(self, call: Call, version: VersionName | None = None) -> Call:
        """Check a call, and bring it down to ``version`` (by default the selected one) if that is older."""
        headers = self.complete(call.contract_headers)
        spec = self.spec_of(headers)
        target = self.selected if version is None else version
        if target not in self.specs:
            raise self.unavailable(target, "Pin one of those, or lift the pin." if version is None else "")
        payload = None if spec is None else self.bind(headers, call.args, call.kwargs)
        if spec is None or payload is None:
            return Call(headers, call.args, call.kwargs)
        if spec.name == target or self.names.index(spec.name) < self.names.index(target):
            self.refuse(self.payload_error(spec, payload))
            return Call(headers, call.args, call.kwargs)
        payload, original = self._downgrade(payload, spec.name, target, headers)
        older = self.version_headers[target].with_sensitive(headers.sensitive)
        return Call(older.replace(result_version=headers.result_version), (), payload, original)

    def _downgrade(
        self, payload: Payload, start: VersionName, target: VersionName, headers: ContractHeaders
    ) -> tuple[Payload, Payload | None]:
        original = None
        converted = False
        for index in range(self.names.index(start), self.names.index(target), -1):
            name, older = self.names[index], self.names[index - 1]
            step = self.versions[name].downgrade
            converted = step not in (None, unchanged)
            if step is None:
                continue
            self.refuse(self.payload_error(self.specs[name], payload))
            original = original or {"version": name, "payload": payload}
            payload = self._step(step, copy_containers(payload), name, older, headers)
        if not converted:
            self.refuse(self.payload_error(self.specs[target], payload) or self._excess(payload, target))
        return payload, original

    def _excess(self, payload: Payload, version: VersionName) -> WorkhorseError | None:
        """An open schema lets through an argument that an old worker's function would choke on."""
        spec, keys = self.specs[version], self._keys[version]
        excess = [name for name in payload if name not in keys]
        if not excess or spec.payload.invites_other_keys or (not keys and spec.parameters is None):
            return None
        name = repr(excess[0]) if excess[0] in self._nameable else "one of its arguments"
        reason = (
            f"that version is the selected one and does not take {name}. Give the later version a downgrade"
        )
        return ContractValidationError(self.task, version, "payload", "", reason)

    def as_sent(self, headers: ContractHeaders) -> ContractHeaders:
        """The complete contract headers of a message that has arrived."""
        return self.complete(
            headers.replace(version=self.contract.unversioned) if headers.version is None else headers
        )

    def must_wait(self, call: Call) -> bool:
        """Whether the message is for another worker, which may yet come."""
        if (
            call.contract_headers.version is None
            or call.contract_headers.version in self.specs
            or self._original(call)
        ):
            return False
        newer = self.is_newer(call.contract_headers)
        return newer is None or (newer and self.contract.on_newer == "defer")

    def _original(self, call: Call) -> tuple[VersionName, Payload] | None:
        if isinstance(call.original, dict) and isinstance(call.original.get("payload"), dict):
            version = version_name(call.original.get("version"))
            if version in self.specs:
                return version, call.original["payload"]
        return None

    def version_to_run(self, call: Call, headers: ContractHeaders) -> tuple[VersionName, Payload | None]:
        """With the original payload, if that is the one to run. Raises if this code can run neither."""
        assert headers.version is not None
        version, payload = self._original(call) or (headers.version, None)
        if version not in self.specs and not (self.is_newer(headers) and self.contract.on_newer == "run"):
            raise self.unavailable(version, "Run it with code that has this version.")
        return version, payload

    def accept(self, call: Call, supplied: int = 0) -> MigratedCall:
        """Validate and migrate a copy of the call. The first ``supplied`` arguments are not payload."""
        headers = self.as_sent(call.contract_headers)
        version, payload = self.version_to_run(call, headers)
        newer = version not in self.specs
        if newer and headers.parameters is None:
            headers = headers.replace(parameters=self.specs[self.last].parameters)
        if payload is None:
            payload = self.bind(headers, call.args, call.kwargs)
        if payload is None:
            return MigratedCall(list(call.args), dict(call.kwargs), self.last)
        if newer:
            version = self.last
            payload = {name: value for name, value in payload.items() if self._reaches_function(name)}
        pending = _plain(headers.parameters)[:supplied] if supplied else ()
        error = self.payload_error(self.specs[version], payload, pending)
        if error is not None and version == self.last and self.models.parsers:
            # A parent's result has the keys that its model writes, and the schema has those that it reads.
            _, as_read = self.models.for_parsers((), (), payload)
            error = self.payload_error(self.specs[version], as_read, pending) and error
        self.refuse(error)
        payload = copy_containers(
            {k: v for k, v in payload.items() if k not in pending} if pending else payload
        )
        leading = self.function.parameters[:supplied]
        payload = self._migrate(payload, version, headers, pending, leading)
        if leading:
            payload.update(zip(leading, call.args, strict=False))
        args, kwargs = self.function.arrange(payload, (headers.parameters or ())[: len(call.args)])
        expected = headers.result_version
        return MigratedCall(args, kwargs, expected if expected in self.specs else version)

    def arguments_for(self, accepted: MigratedCall) -> tuple[Sequence[Any], Payload]:
        """What the function is called with."""
        if not self.models.parsers:
            return accepted.args, accepted.kwargs
        return self.models.for_parsers(self.function.parameters, accepted.args, accepted.kwargs)

    def rewrite(
        self, sent: Call, accepted: MigratedCall, stated: ContractHeaders, args: Any, kwargs: Any
    ) -> Call:
        """The call of a retry that gives new ``args``, new ``kwargs`` or both."""
        headers = self.complete(stated).with_sensitive(sent.contract_headers.sensitive)
        spec = self.spec_of(headers)
        if args is None or kwargs is None:
            # By name, because a migration may have moved an argument from one half to the other.
            migrated = bind(self.function.parameters, accepted.args, accepted.kwargs)
            given_by_position = _plain(sent.contract_headers.parameters)[: len(sent.args)]
            replaced = given_by_position if kwargs is None else sent.kwargs
            kept = {name: value for name, value in migrated.items() if name not in replaced}
            new = self.bind(headers, args or (), kwargs or {})
            args, kwargs = (args or (), kept) if new is None else ((), {**kept, **new})
        payload = self.bind(headers, args, kwargs)
        if spec is not None and payload is not None:
            self.refuse(self.payload_error(spec, payload))
        if accepted.result_version != headers.version:
            headers = headers.replace(result_version=accepted.result_version)
        return Call(headers, args, kwargs)

    def _reaches_function(self, name: str) -> bool:
        return self.function.takes(name) and not self.specs[self.last].payload.forbids_key(name)

    def _migrate(
        self,
        payload: Payload,
        start: VersionName,
        headers: ContractHeaders,
        pending: Parameters = (),
        leading: Parameters = (),
    ) -> Payload:
        for index in range(self.names.index(start) + 1, len(self.names)):
            older, name = self.names[index - 1], self.names[index]
            step = self.versions[name].migrate or unchanged
            payload = self._step(
                step, payload, older, name, headers, leading if name == self.last else pending
            )
        return payload

    def _step(
        self,
        step: Callable[[Payload], Payload],
        payload: Payload,
        start: VersionName,
        end: VersionName,
        headers: ContractHeaders,
        pending: Parameters = (),
    ) -> Payload:
        converted = self._run(step, payload, start, end, headers)
        if not isinstance(converted, dict) or not all(isinstance(name, str) for name in converted):
            reason = f"It must return the payload as a dict by name, and returned {type(converted).__name__}."
            raise MigrationError(self.task, start, end, reason)
        if error := self.payload_error(self.specs[end], converted, pending):
            self.refuse(MigrationError(self.task, start, end, str(error)))
        return converted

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
            cause = redact_error(error) if self.sensitive or headers.sensitive else error
            reason = f"It raised {type(error).__name__}."
        raise MigrationError(self.task, start, end, reason) from cause

    def deliver(self, result: Any, version: VersionName, headers: ContractHeaders) -> Any:
        """The function's result, converted for and checked against the version that the caller expects."""
        for index in range(len(self.names) - 1, self.names.index(version), -1):
            name = self.names[index]
            if step := self.versions[name].downgrade_result:
                result = self._run(step, result, name, self.names[index - 1], headers)
        self.refuse(self.result_error(self.specs[version], result))
        return result

    def readings(self, call: Call) -> dict[VersionName, Any]:
        readings = {}
        for name, spec in self.specs.items():
            try:
                payload = bind(spec.parameters, call.args, call.kwargs)
                if self.payload_error(spec, payload) is None:
                    readings[name] = self._migrate(copy_containers(payload), name, call.contract_headers)
            except (BindingError, MigrationError):
                continue
        return readings


def _plain(parameters: Parameters | None) -> Parameters:
    return tuple(name.removeprefix("*") for name in parameters or ())
