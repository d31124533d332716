"""Lets callers pass, and handlers return, models and dataclasses."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from kombu.exceptions import EncodeError
from kombu.utils.json import JSONEncoder

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.binding import Function
from celery_workhorse.contracts.errors import ContractValidationError, VersionName
from celery_workhorse.contracts.instances import Flattener, Parser, keep_secret, mask_secret, paths_of
from celery_workhorse.contracts.json_values import SCALARS
from celery_workhorse.contracts.model_values import is_record
from celery_workhorse.contracts.model_writer import FieldError, Place, UnmarkedSecretError
from celery_workhorse.contracts.task_contract import TaskContract
from celery_workhorse.task import eager
from celery_workhorse.task.registry import DECLARED, ContractRegistry
from celery_workhorse.upstream import models


def parsers_of(run: Any) -> dict[str, Parser]:
    """For a task with a contract."""
    return models.parsed_arguments(run)


def parsers_of_task(task: Any) -> dict[str, Parser]:
    has_contract = getattr(task, DECLARED, None) is not None
    parsers = parsers_of(getattr(task, "run", None))
    return {name: parser for name, parser in parsers.items() if has_contract or not parser.needs_contract}


def _travels(value: Any) -> bool:
    """A type that is registered with Kombu reaches the handler as itself."""
    try:
        JSONEncoder().default(value)
    except TypeError:
        return False
    return True


def only_scalars(args: Any, kwargs: Any) -> bool:
    return (not args or (type(args) in (tuple, list) and SCALARS.issuperset(map(type, args)))) and (
        not kwargs or (type(kwargs) is dict and SCALARS.issuperset(map(type, kwargs.values())))
    )


def flat_call(task: Any, args: Any, kwargs: Any, options: Mapping[str, Any], *, partial: bool = False) -> Any:
    """The ``args`` and ``kwargs`` to send. A ``partial`` call may yet get arguments in front of its own."""
    declared: TaskContract = getattr(task, DECLARED)
    is_typed = declared.contract.has_types or declared.sensitive.payload
    if not (is_typed or declared.models.parsers) or only_scalars(args, kwargs):
        return args, kwargs
    serializer = options.get("serializer") or task.serializer
    if serializer == "pickle":
        return args, kwargs
    if not is_typed:
        args, kwargs = models.dump_arguments(task, args, kwargs)
    stated = signatures.stated_headers(task.name, options).version
    call = _CallFlattener(declared, stated if stated in declared.specs else declared.last, serializer)
    if args and isinstance(args, list | tuple):
        names = declared.specs[call.version].parameters or declared.function.parameters
        args = tuple(
            call.argument(value, names[index : None if partial else index + 1] or names[-1:])
            for index, value in enumerate(args)
        )
    if type(kwargs) is dict:
        kwargs = {name: call.argument(value, [str(name)]) for name, value in kwargs.items()}
    elif is_record(kwargs):
        kwargs = call.payload(kwargs)
    return args, kwargs


class _CallFlattener:
    def __init__(self, contract: TaskContract, version: VersionName, serializer: str) -> None:
        self.contract = contract
        self.version = version
        self._flattener = functools.partial(Flattener, _travels, keeps_objects=serializer == "json")

    def argument(self, value: Any, names: Sequence[str]) -> Any:
        if type(value) in SCALARS:
            return value
        contract = self.contract
        place, parser = contract.models.argument(self.version, contract.sensitive.payload, names, value)
        if place.field and not contract.can_name(place.field[0]):
            place = place._replace(field=("*",))
        return self._flatten(value, place, parser, lambda flat: contract.fits(self.version, names, flat))

    def payload(self, value: Any) -> Any:
        """An instance that stands for all the keyword arguments."""
        contract = self.contract
        place = contract.models.root(self.version, contract.sensitive.payload)
        spec = contract.specs[self.version]
        flat = self._flatten(value, place, None, lambda flat: contract.payload_error(spec, flat) is None)
        if not isinstance(flat, dict):
            return flat
        computed = getattr(type(value), "model_computed_fields", ())
        return {name: flat[name] for name in flat if name not in computed or contract.function.takes(name)}

    def _flatten(self, value: Any, place: Place, parser: Parser | None, fits: Callable[[Any], bool]) -> Any:
        try:
            flattener = self._flattener()
            flat = flattener.flatten(value, place, parser)
            if flattener.altered and not fits(flat):
                # The schema describes what the model reads, and a serializer may write another type.
                return self._flattener(use_serializers=False).flatten(value, place, parser)
            return flat
        except FieldError as error:
            is_secret, reason = isinstance(error, UnmarkedSecretError), str(error)
        # Outside the except block, so that no error which saw the value becomes the context.
        refusal = ContractValidationError(self.contract.task, self.version, "payload", "", reason)
        if is_secret:
            raise EncodeError(str(refusal))
        self.contract.refuse(refusal)
        return _unchecked(self._flattener(keep_secret, checks=False), value, place)


def _unchecked(flattener: Flattener, value: Any, place: Place) -> Any:
    try:
        return flattener.flatten(value, place)
    except FieldError:
        # Validation refuses the object, by its type's name.
        return value


def flat_result(task: Any, contract: TaskContract, result: Any) -> Any:
    if type(result) in SCALARS or not (contract.contract.has_types or contract.sensitive.result):
        return result
    if task.serializer == task.app.conf.result_serializer == "pickle":
        return result
    place = Place((), paths_of(contract.sensitive.result))
    try:
        flat = Flattener(_travels, keep_secret, checks=False).flatten(result, place)
    except FieldError as error:
        reason = str(error)
    else:
        if flat is not result:
            _check_for_receivers(task, contract, result, {})
        return flat
    contract.refuse(ContractValidationError(task.name, contract.last, "result", "", reason))
    return result


def dump_result(app: Any, name: str, model: Any, options: Mapping[str, Any]) -> Any:
    """For ``pydantic=True``, where Celery's own dump would hand the next step asterisks."""
    task = app.tasks.get(name)
    declared: TaskContract | None = getattr(task, DECLARED, None)
    if declared is None or options.get("mode", "json") != "json":
        return model
    _check_for_receivers(task, declared, model, options)
    if not declared.sensitive.result:
        return model
    flattener = Flattener(lambda _: False, mask_secret, checks=False, dump_options=dict(options))
    return _unchecked(flattener, model, Place((), paths_of(declared.sensitive.result)))


def _check_for_receivers(task: Any, contract: TaskContract, result: Any, options: Mapping[str, Any]) -> None:
    """A caller gets what a model writes. A task that is handed the result must get all of its values."""
    place = Place((), paths_of(contract.sensitive.result))
    for parser in set(_receiving_parsers(task, result)):
        try:
            Flattener(_travels, mask_secret, dump_options=dict(options)).flatten(result, place, parser)
            continue
        except FieldError as error:
            reason = f"it is handed to another task, and {error}"
        contract.refuse(ContractValidationError(task.name, contract.last, "result", "", reason))


def _receiving_parsers(task: Any, result: Any) -> Iterator[Parser | None]:
    """One for each task that gets the result: its parser, if it rebuilds the result's own class."""
    request = task.request
    if request.called_directly:
        return
    steps, bodies = eager.later_steps(task.name) if request.is_eager else ([], [])
    steps = [*steps, *(request.callbacks or ()), *(request.chain or ())[-1:]]
    if not request.chain:
        bodies = [*bodies, request.chord]
    if any(not body.get("immutable") for body in signatures.first_tasks(bodies)):
        yield None
    for step in signatures.first_tasks(steps):
        if not step.get("immutable"):
            parser = _first_parser(ContractRegistry.of(task.app).tasks.get(step["task"]))
            yield parser if parser is not None and parser.model is type(result) else None


@functools.lru_cache(maxsize=1024)
def _first_parser(task: Any) -> Parser | None:
    declared: TaskContract | None = getattr(task, DECLARED, None)
    parsers = declared.models.parsers if declared else parsers_of_task(task)
    if not parsers:
        return None
    function = declared.function if declared else Function(task.run)
    return parsers.get(function.parameters[0]) if function.parameters else None
