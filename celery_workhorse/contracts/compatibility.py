"""Whether every payload of one version fits another, as ``migrate=unchanged`` claims."""

import importlib.util
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from celery_workhorse.contracts.binding import Function, Payload
from celery_workhorse.contracts.definition import unchanged
from celery_workhorse.contracts.errors import ContractDefinitionError, VersionName
from celery_workhorse.contracts.json_values import DEFAULT_MAX_BYTES
from celery_workhorse.contracts.resolved_contract import ResolvedContract, VersionSpec
from celery_workhorse.contracts.schemas.compiled import CompiledSchema
from celery_workhorse.contracts.schemas.containment import Containment, contains
from celery_workhorse.contracts.schemas.examples import examples
from celery_workhorse.contracts.task_contract import TaskContract

_SAMPLES = 100


class Fit(NamedTuple):
    task: str
    from_version: VersionName
    to_version: VersionName
    verdict: Literal["proved", "refuted", "undecided"]
    reason: str | None = None
    # One that shows a refutation. It is made up from the schemas, and so holds nobody's data.
    payload: Payload | None = None


def check_unchanged_steps(contract: TaskContract) -> Iterator[Fit]:
    for older, newer in itertools.pairwise(contract.names):
        if contract.versions[newer].migrate is unchanged:
            yield fit(contract, older, newer)


def fit(contract: ResolvedContract, start: VersionName, end: VersionName) -> Fit:
    """If ``end`` is the last version of a task's own contract, the payloads must fit the function too."""
    source, target = contract.specs[start], contract.specs[end]
    function = contract.function if isinstance(contract, TaskContract) else None
    names = _possible_names(source, function)
    given = [source.payload.document, _object(names, [])]
    answers = [contains(target.payload.document, given)]
    if function and isinstance(contract, TaskContract) and contract.typing and end == contract.last:
        answers.append(_fits_function(function, source, names, given))

    def shows_it(payload: Any) -> bool:
        return (
            isinstance(payload, dict)
            and (names is None or payload.keys() <= names)
            and ResolvedContract.payload_error(contract, source, payload) is None
            and contract.payload_error(target, payload) is not None
        )

    about = (contract.task, start, end)
    if all(answer.holds for answer in answers):
        before, after = (
            spec.max_payload_bytes or contract.limits.payload or DEFAULT_MAX_BYTES
            for spec in (source, target)
        )
        if after < before:
            return Fit(*about, "undecided", f"The size limit falls from {before:,} to {after:,} bytes.")
        return Fit(*about, "proved")
    differences = [answer.difference for answer in answers if answer.difference is not None]
    built = itertools.chain.from_iterable(map(examples, [*differences, source.payload.document]))
    payload = next(filter(shows_it, built), None)
    if payload is None and _can_sample():
        payload = _sample(differences, source, shows_it)
    if payload is not None:
        return Fit(*about, "refuted", str(contract.payload_error(target, payload)), payload)
    advice = "" if _can_sample() else " With the `testing` extra, generated payloads are tried too."
    if any(answer.holds is False for answer in answers):
        return Fit(*about, "refuted", f"The schemas show that some do not, but none was found.{advice}")
    return Fit(*about, "undecided", f"The schemas cannot be compared exactly, and no payload failed.{advice}")


def _possible_names(spec: VersionSpec, function: Function | None) -> set[str] | None:
    """An open schema allows any key, but no caller could have passed one that the function did not take."""
    if spec.payload.invites_other_keys or (function and function.takes_any and not function.passes_through):
        return None
    return spec.names or (set(function.names) if function and not function.takes_any else None)


def _object(names: set[str] | None, required: list[str]) -> dict[str, Any]:
    keys = {} if names is None else {"propertyNames": {"enum": sorted(names)} if names else False}
    return {"type": "object", "required": required, **keys}


def _fits_function(
    function: Function, spec: VersionSpec, names: set[str] | None, given: list[Any]
) -> Containment:
    taken = None if function.takes_any else set(function.names)
    # A *parameter of the old version was always bound to a list.
    needs_list = function.rest and not function.passes_through
    needs_list = needs_list and f"*{function.rest}" not in (spec.parameters or ())
    if (
        function.required <= set(spec.payload.names_under("required"))
        and (taken is None or (names is not None and names <= taken))
        and not needs_list
    ):
        # This is enough for most, also for a schema that the library cannot work with.
        return Containment(True)
    rest = {"properties": {function.rest: {"type": "array"}}} if needs_list else {}
    return contains({**_object(taken, sorted(function.required)), **rest}, given)


def _can_sample() -> bool:
    return importlib.util.find_spec("hypothesis_jsonschema") is not None


def _sample(differences: list[Any], spec: VersionSpec, shows_it: Callable[[Any], bool]) -> Payload | None:
    import hypothesis

    from celery_workhorse.contracts import generated_payloads

    for difference in [*differences, None]:
        try:
            payloads = (
                generated_payloads.payloads(spec)
                if difference is None
                else generated_payloads.objects(CompiledSchema.of(difference))
            )
            found: Payload = hypothesis.find(
                payloads, shows_it, settings=generated_payloads.settings(_SAMPLES)
            )
        except (hypothesis.errors.HypothesisException, ContractDefinitionError):
            continue
        return found
    return None
