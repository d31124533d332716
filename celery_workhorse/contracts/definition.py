"""``Contract`` and ``Version``: what a user declares, checked as far as can be without the task."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeVar

from celery_workhorse.contracts import sources
from celery_workhorse.contracts.binding import Payload, are_parameters
from celery_workhorse.contracts.errors import MAX_BYTES, ContractDefinitionError, Kind, VersionName
from celery_workhorse.contracts.headers import NAME_RULE, version_name
from celery_workhorse.contracts.schemas.compiled import CompiledSchema
from celery_workhorse.contracts.schemas.keywords import same_meaning
from celery_workhorse.contracts.sensitive import Keys, Sensitive, key_problem
from celery_workhorse.contracts.sources import SchemaSource

T = TypeVar("T")


def unchanged(value: T) -> T:
    """The step between two versions when nothing has to be converted.

    ``contracts check`` tries to prove that. It covers only the keys that the old version names, unless that
    has ``additionalProperties`` or ``patternProperties`` that allow more, or the function takes ``**kwargs``.
    Two different patterns, draft 4's integers and a lower size limit usually leave it undecided.
    """
    return value


def is_size_limit(value: object) -> bool:
    return type(value) is int and 0 < value <= MAX_BYTES


def _takes_one_argument(step: Callable[..., Any]) -> bool:
    try:
        inspect.signature(step, follow_wrapped=False).bind(None)
    except TypeError:
        return False
    except ValueError:
        # A builtin, such as dict, may have no signature.
        pass
    return True


class Version:
    """One shape of a task's payload and result, and the steps between it and the version before.

    A ``name`` that is a string cannot be all digits, or start with ".", "+" or "-".

    Positional arguments take their names from the first of these that has them: the message, ``parameters``,
    the function (for the last version), the order that was stored with the version, and the order of the
    schema's ``properties``.

    Schemas see a value's plain JSON form. Dates and times are in ISO 8601, ``bytes`` are their text if that
    is UTF-8 and else base64, keys are as ``json.dumps`` writes them, and a type that Kombu can encode is what
    it encodes to. Keys that collide as strings and more than 128 levels are refused. In a size, a NUL or a
    lone surrogate counts as six bytes.

    In a sensitive key that is a pointer, write "/" in a name as "~1", and "~" as "~0". A key inside a model
    is hidden under all of that field's aliases. In a result, a string that a pointer leads into is hidden
    whole if the schema allows no object there or the text has the key's name. Where a type or a schema with a
    secret contains itself, the nested part is hidden whole.
    """

    def __init__(
        self,
        name: VersionName,
        *,
        payload: SchemaSource = True,
        result: SchemaSource = True,
        migrate: Callable[[Payload], Payload] | None = None,
        downgrade: Callable[[Payload], Payload] | None = None,
        downgrade_result: Callable[[Any], Any] | None = None,
        parameters: Sequence[str] | None = None,
        sensitive_payload_keys: Iterable[str] = (),
        sensitive_result_keys: Iterable[str] = (),
        max_payload_bytes: int | None = None,
        max_result_bytes: int | None = None,
    ) -> None:
        if name is None or version_name(name) != name:
            raise ContractDefinitionError(f"{name!r} cannot name a version: {NAME_RULE}.")
        self.name = name
        self.payload, payload_secrets = self._schema("payload", payload)
        self.result, result_secrets = self._schema("result", result)
        self.payload_type = sources.type_of(payload)
        self.has_types = sources.is_type(payload) or sources.is_type(result)
        for schema in self.payload.top_level():
            if "object" not in schema.get("type", "object"):
                raise self._error("a payload is the call's arguments by name, so its type must be object.")
        steps = {"migrate": migrate, "downgrade": downgrade, "downgrade_result": downgrade_result}
        for option, step in steps.items():
            if step is not None and not callable(step):
                raise self._error(f"{option} must be a function, not {type(step).__name__}.")
            if step is not None and not _takes_one_argument(step):
                value = "result" if option == "downgrade_result" else "payload, as a dict"
                raise self._error(f"{option} must take one argument: the {value}.")
        self.migrate = migrate
        self.downgrade = downgrade
        self.downgrade_result = downgrade_result
        if parameters is not None and not are_parameters(parameters):
            raise self._error("parameters must be a list of different names; only the last may start with *.")
        self.parameters = None if parameters is None else tuple(parameters)
        self.listed = Sensitive(
            self._keys("sensitive_payload_keys", sensitive_payload_keys),
            self._keys("sensitive_result_keys", sensitive_result_keys),
        )
        self.sensitive_payload_keys = self.listed.payload | payload_secrets
        self.sensitive_result_keys = self.listed.result | result_secrets
        self.max_payload_bytes = self._limit("max_payload_bytes", max_payload_bytes)
        self.max_result_bytes = self._limit("max_result_bytes", max_result_bytes)

    def __repr__(self) -> str:
        return f"Version({self.name!r})"

    def _error(self, reason: str) -> ContractDefinitionError:
        return ContractDefinitionError(f"Version {self.name}: {reason}")

    def _schema(self, kind: Kind, source: SchemaSource) -> tuple[CompiledSchema, Keys]:
        try:
            return sources.load(source, kind)
        except ContractDefinitionError as error:
            raise self._error(f"the {kind} schema is refused {error}") from None

    def _keys(self, option: str, given: Iterable[str]) -> Keys:
        if isinstance(given, str | bytes) or not isinstance(given, Iterable):
            raise self._error(f"{option} must be a list of keys, not {type(given).__name__}.")
        keys = list(given)
        for key in keys:
            if problem := key_problem(key):
                raise self._error(f"{option} has {key!r}, but {problem}.")
        return frozenset(keys)

    def _limit(self, option: str, given: int | None) -> int | None:
        if given is not None and not is_size_limit(given):
            raise self._error(
                f"{option} must be a whole number from 1 to {MAX_BYTES} (64 MiB), not {given!r}."
            )
        return given


class Contract:
    """A task's versions, oldest first. The task's function takes the last.

    For ``on_newer``, numbered versions are compared by number. A named version is newer if its producer also
    had the worker's last version, and retired if it was stored before that one. A message whose version is
    known to be neither waits for another worker.
    """

    def __init__(
        self,
        *versions: Version,
        current: VersionName | None = None,
        unversioned: VersionName | None = None,
        on_newer: Literal["defer", "run", "fail"] = "defer",
        enforce: bool = True,
    ) -> None:
        if not versions or not all(isinstance(version, Version) for version in versions):
            raise ContractDefinitionError(
                "A Contract takes one or more Version objects, each as an argument."
            )
        names = [version.name for version in versions]
        if len(set(names)) != len(names):
            raise ContractDefinitionError(f"Each version needs a name of its own; these are {names}.")
        numbers = [name for name in names if isinstance(name, int)]
        if numbers != sorted(numbers):
            raise ContractDefinitionError(
                f"Versions are listed oldest first, so numbers rise; these are {names}."
            )
        for before, after in itertools.pairwise(versions):
            _check_steps(before, after)
        for option, name in (("current", current), ("unversioned", unversioned)):
            if name is not None and (type(name) not in (int, str) or name not in names):
                raise ContractDefinitionError(f"{option}={name!r} is not one of the versions {names}.")
        if on_newer not in ("defer", "run", "fail"):
            raise ContractDefinitionError(f'on_newer must be "defer", "run" or "fail", not {on_newer!r}.')
        if not isinstance(enforce, bool):
            raise ContractDefinitionError(f"enforce must be True or False, not {enforce!r}.")
        self.versions = versions
        self.has_types = any(version.has_types for version in versions)
        self.current = names[-1] if current is None else current
        self.unversioned = names[0] if unversioned is None else unversioned
        self.on_newer = on_newer
        self.enforce = enforce

    def __repr__(self) -> str:
        return f"Contract({', '.join(map(repr, self.versions))})"


def _check_steps(before: Version, after: Version) -> None:
    if after.migrate is None:
        raise ContractDefinitionError(
            f"Version {after.name} does not say how a payload of version {before.name} becomes its own. "
            "Give it migrate=<function>, or migrate=unchanged if old payloads already fit."
        )
    if after.downgrade_result is None and not (
        before.result.allows_anything or same_meaning(before.result.document, after.result.document)
    ):
        raise ContractDefinitionError(
            f"Version {after.name} changes the result schema of version {before.name}, whose callers still "
            "expect the old one. Give it downgrade_result=<function>, or downgrade_result=unchanged if new "
            "results already fit."
        )
