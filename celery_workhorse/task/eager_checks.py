"""Makes eager mode refuse what a real send refuses, and at the same point: before any task runs."""

from collections.abc import Mapping
from typing import Any

from celery.canvas import maybe_signature
from kombu import serialization

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.contracts.signatures import MAPS, Signature, Supplied
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.task import awaiting, eager, embedded_signatures, instances, sending, tagging
from celery_workhorse.task.registry import DECLARED, ContractRegistry


def checked_call(task: Any, args: Any, kwargs: Any, options: Mapping[str, Any]) -> Call:
    """The call as a message would hold it."""
    if not isinstance(args or (), list | tuple):
        raise TypeError("task args must be a list or tuple")
    if not isinstance(kwargs or {}, Mapping):
        raise TypeError("task keyword arguments must be a mapping")
    registry = ContractRegistry.of(task.app)
    has_contract = _has_contract(registry, task.name, kwargs)
    if getattr(task, DECLARED, None) and task.app.conf.task_protocol != 2:
        raise ConfigurationError(f"{task.name} has a contract, which needs task_protocol = 2.")
    call, _ = sending.prepare(registry, None, sending.stated_call(task.name, args, kwargs, options), options)
    if has_contract:
        _serialize(task, call.args, call.kwargs, options)
    return call


def _has_contract(registry: ContractRegistry, name: str, kwargs: Any) -> bool:
    return registry.declared(signatures.map_target(kwargs)["task"] if name in MAPS else name) is not None


def _serialize(task: Any, args: Any, kwargs: Any, options: Mapping[str, Any]) -> None:
    if task.name in MAPS:
        kwargs = {"it": list(kwargs["it"])}
    serialization.dumps((args, kwargs), options.get("serializer") or task.serializer)


def apply_task(
    original: Any, task: Any, args: Any = None, kwargs: Any = None, *more: Any, **options: Any
) -> Any:
    """Wraps ``Task.apply``. A task with a contract has checked its own arguments by now."""
    awaiting.prepare_all(task.app)
    registry = ContractRegistry.of(task.app)
    if getattr(task, DECLARED, None) is None and (task.name in MAPS or registry.limits.payload):
        checked_call(task, args, kwargs, options)
    if (given := options.get(tagging.GIVEN)) is not None:
        tagging.check_given(registry, task.name, given)
    links = {**options, **dict(zip(("link", "link_error"), more, strict=False))}
    for option in ("link", "link_error"):
        if links.get(option):
            _stamp_later_tasks(task.app, links[option], signatures.LINKS[option], [])
    return eager.apply(original, task, args, kwargs, *more, **options)


def apply_map_async(original: Any, signature: Any, *args: Any, **options: Any) -> Any:
    """Wraps ``apply_async`` of ``map`` and ``starmap``, which serializes the items before ``apply``."""
    if signature.app.conf.task_always_eager:
        checked_call(signature.type, (), signature.kwargs, options)
    return original(signature, *args, **options)


def apply_canvas(original: Any, canvas: Any, args: Any = None, *more: Any, **options: Any) -> Any:
    """Wraps ``apply`` of chains and chords. Their later tasks are checked now, as in a first message."""
    app = canvas.app
    if options.get("body") is not None:
        body = options["body"] = _stamp_later_tasks(app, options["body"], 1, [])
        pairs = [(canvas.tasks, body)]
    elif canvas.subtask_type == "chord":
        canvas = _stamp_later_tasks(app, canvas, len(args or ()), signatures.first_tasks(canvas))
        pairs = [(canvas.tasks, canvas.body)]
    else:
        canvas = _stamp_later_tasks(app, canvas, len(args or ()), signatures.first_tasks(canvas))
        pairs = list(zip(canvas.tasks, canvas.tasks[1:], strict=False))
        for option in ("link", "link_error"):
            _stamp_later_tasks(app, options.get(option), signatures.LINKS[option], [])

    def run() -> Any:
        for before, after in pairs:
            in_list = canvas.subtask_type == "chord" or before.get("subtask_type") == "group"
            eager.note_later_step(before, after, in_list=in_list)
        return original(canvas, args, *more, **options)

    return eager.apply(run)


def check_members(app: Any, members: list[Any]) -> None:
    """Refuse a group with a member that the serializer would refuse."""
    _stamp_later_tasks(app, members, None, signatures.first_tasks(members))


def _stamp_later_tasks(app: Any, canvas: Any, supplied: Supplied, first: list[Signature]) -> Any:
    """A stamped task is checked again only when it starts, so a bad result of its parent fails just it."""
    registry = ContractRegistry.of(app)
    stamp_version = embedded_signatures.version_stamper(registry, None)
    first_ids = set(map(id, first))

    def visit(signature: Signature, supplied: Supplied) -> Signature:
        args, kwargs = signature.get("args") or (), signature.get("kwargs") or {}
        task, options = registry.tasks.get(signature["task"]), signature.get("options") or {}
        if task is None or not _has_contract(registry, task.name, kwargs):
            return signature
        if id(signature) not in first_ids:
            signature = stamp_version(signature, supplied)
        elif task.name not in MAPS:
            args, kwargs = instances.flat_call(task, args, kwargs, options, partial=True)
            if signatures.is_signature(canvas):
                # A real send checks the contract before it serializes. A group's members have been checked.
                return signature
        _serialize(task, args, kwargs, options)
        return signature

    stamped = signatures.rewrite(canvas, visit, supplied)
    return maybe_signature(stamped, app=app) if signatures.is_signature(stamped) else stamped
