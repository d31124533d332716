"""Gives each call the shape in which its producer's function took it, and judges one from another release."""

import functools
import hashlib
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

from celery_workhorse.contracts import call_shapes, function_signatures, hints, signatures
from celery_workhorse.contracts.call_shapes import OTHER_KEYWORDS, SHAPE, Lack, Shape
from celery_workhorse.contracts.errors import VersionName
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.contracts.schemas import keywords
from celery_workhorse.task import instances
from celery_workhorse.task.registry import DECLARED


@functools.lru_cache(maxsize=4096)
def function_of(task: Any, version: VersionName | None = None) -> Shape:
    """The part of a shape that is the same for every call of the task in this version."""
    contract = getattr(task, DECLARED, None)
    shape = Shape(version="" if version is None else str(version))
    if contract is not None and version not in (None, contract.contract.unversioned):
        shape = shape._replace(needs_contract="y")
    if contract is not None and version != contract.last:
        return shape
    try:
        parameters = function_signatures.as_text(inspect.signature(task.run))
    except (TypeError, ValueError):
        return shape
    parsed = instances.parsers_of_task(task)
    schemas = hints.of_parameters(task.run).schemas if parsed else {}
    models = ",".join(f"{name} #{_digest(schemas[name])}" for name in parsed if name in schemas)
    return shape._replace(parameters=parameters, models=models)


def _digest(schema: Any) -> str:
    return hashlib.sha256(json.dumps(keywords.essence(schema), sort_keys=True).encode()).hexdigest()[:8]


def target_of(name: str, version: Any, kwargs: Mapping[str, Any]) -> tuple[str, Any]:
    """The task whose function gets the arguments, and their version."""
    if name not in signatures.MAPS:
        return name, version
    headers = signatures.headers_of(signatures.map_target(kwargs))
    return headers.task, headers.version


def _producers_function(tasks: Mapping[str, Any], name: str, version: Any, stamp: Any) -> Shape | None:
    if stamp is not None:
        return call_shapes.read(stamp, version)
    task = tasks.get(name)
    return None if task is None or name.startswith("celery.") else function_of(task, version)


def header(
    tasks: Mapping[str, Any], name: str, version: Any, args: Any, kwargs: Any, stamp: Any = None
) -> dict[str, str]:
    """``stamp`` is the option of an embedded signature, whose producer may be another release than this."""
    function = _producers_function(tasks, *target_of(name, version, kwargs), stamp)
    if function is None:
        return {}
    if name in signatures.MAPS:
        calls = signatures.mapped_calls(name, kwargs)
        counts = sorted({len(call) for call in calls if isinstance(call, list | tuple)})
        # Those between the fewest and the most fit where both do.
        text = call_shapes.of_call(function, tuple(dict.fromkeys(counts[:1] + counts[-1:])), ())
    else:
        text = call_shapes.of_call(function, (len(args or ()),), tuple(kwargs or ()))
    return {SHAPE: text} if text else {}


def stamped(tasks: Mapping[str, Any], signature: signatures.Signature) -> signatures.Signature:
    options = signature.get("options") or {}
    if SHAPE in options:
        return signature
    target = target_of(
        signature["task"], signatures.headers_of(signature).version, signature.get("kwargs") or {}
    )
    function = _producers_function(tasks, *target, None)
    if function is None or not (function.parameters or function.needs_contract):
        return signature
    return {**signature, "options": {**options, SHAPE: str(function)}}


def send_unchecked(apply_async: Any, task: Any, /, *args: Any, **options: Any) -> Any:
    """Wraps ``Task.apply_async`` for a stamped signature.

    Celery would check it against this release's function, and fail the step before it if it did not fit.
    """
    if task.typing and options[SHAPE] != str(function_of(task)):
        # A copy, because other threads use the task.
        unchecked = object.__new__(type(task))
        vars(unchecked).update(vars(task), typing=False)
        task = unchecked
    return apply_async(task, *args, **options)


def lack_of(task: Any, shape: Shape, version: Any, read_call: Callable[[], Call | None]) -> Lack | None:
    """What the task lacks to take a call of that shape. ``read_call`` is used only if the values matter."""
    contract = getattr(task, DECLARED, None)
    if contract is None and shape.needs_contract:
        return Lack(call_shapes.CONTRACT)
    # A contract migrates the calls of its other versions, and for those its function has no parameters.
    own = function_of(task, None if contract is None else version)
    if not (own.parameters and shape.parameters):
        return None
    if own.parameters != shape.parameters and (
        lack := call_shapes.lack(own.parameters, shape, keywords_of(shape, read_call))
    ):
        return lack
    return _refused_model(task, own, shape, read_call) if contract is None else None


def keywords_of(shape: Shape, read_call: Callable[[], Call | None]) -> frozenset[str]:
    names = call_shapes.items(shape.keywords)
    call = read_call() if OTHER_KEYWORDS in names else None
    return frozenset(names if call is None else map(str, call.kwargs))


def _refused_model(task: Any, own: Shape, shape: Shape, read_call: Callable[[], Call | None]) -> Lack | None:
    if not (own.models and shape.models) or own.models == shape.models:
        return None
    call, parsers = read_call(), instances.parsers_of_task(task)
    if call is None or call.encrypted:
        return None
    arguments = {**dict(zip(inspect.signature(task.run).parameters, call.args, strict=False)), **call.kwargs}
    for model in set(call_shapes.items(shape.models)).difference(call_shapes.items(own.models)):
        name = model.partition(" ")[0]
        if name in parsers and arguments.get(name) is not None:
            try:
                parsers[name].validate(arguments[name])
            except Exception:  # The model's validators are the app's code.
                return Lack(call_shapes.MODEL, model)
    return None
