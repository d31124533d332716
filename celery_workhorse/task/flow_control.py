"""A task's ``unique`` and ``limits``, checked against its function and its app."""

import difflib
import hashlib
import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from celery import current_task

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.binding import Function
from celery_workhorse.contracts.errors import ContractDefinitionError
from celery_workhorse.contracts.flow_options import Concurrency, Debounce, Ordered, Rate, Unique
from celery_workhorse.contracts.pointers import Steps, split_pointer
from celery_workhorse.db import ordering
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.db.limits import ID_LENGTH, Limit
from celery_workhorse.task.previous_names import names_of
from celery_workhorse.upstream.opt_in import names_this_package
from celery_workhorse.upstream.wrapping import surround

# The attribute of a task class that holds its ``FlowControl``.
FLOW_CONTROL = "_flow_control"

# A message's keys are a part of an index entry, whose size is limited.
_MOST_LIMITS = 8

_LARGEST_LIMIT = 1_000_000_000
_LONGEST_SECONDS = 366 * 24 * 3600
_LONGEST_NAME = 200

_SHARED = "_workhorse_named_limits"


class KeyedLimit(NamedTuple):
    limit: Limit
    by: tuple[Steps, ...]


class FlowControl:
    def __init__(
        self, task: str, run: Callable[..., Any], function: Function, unique: Any, limits: Any
    ) -> None:
        self.task = task
        self.function = function
        parameters = inspect.signature(run).parameters.values()
        self.defaults = {one.name: one.default for one in parameters if one.default is not one.empty}
        # The arguments that have a name in the function, in its order.
        self.named = [one.name for one in parameters if one.kind is not one.VAR_KEYWORD]
        self.unique: Unique | Debounce | None = unique
        self.unique_by = self._check_unique(unique)
        self.ordered: Ordered | None = None
        self.limits = self._check_limits(limits)
        self.frees_key_at_start = isinstance(unique, Unique) and unique.until == "started"

    def _refuse(self, option: object, problem: str) -> NoReturn:
        raise ContractDefinitionError(f"{self.task} has {option!r}, but {problem}")

    def _check_unique(self, unique: Any) -> tuple[Steps, ...] | None:
        if unique is None:
            return None
        if isinstance(unique, Unique):
            if unique.until not in ("finished", "started"):
                self._refuse(unique, 'until must be "finished" or "started".')
            self._check_seconds(unique, "seconds", optional=True)
        elif isinstance(unique, Debounce):
            self._check_seconds(unique, "seconds")
            self._check_seconds(unique, "max_wait", optional=True)
            if unique.max_wait is not None and unique.max_wait < unique.seconds:
                self._refuse(unique, "max_wait must not be less than seconds.")
        else:
            raise ContractDefinitionError(
                f"The option unique of {self.task} must be a Unique(...) or a Debounce(...), not {unique!r}."
            )
        return None if unique.by is None else self._check_by(unique)

    def _check_limits(self, given: Any) -> list[KeyedLimit]:
        if not (
            isinstance(given, list | tuple)
            and all(isinstance(one, Concurrency | Rate | Ordered) for one in given)
        ):
            raise ContractDefinitionError(
                f"The option limits of {self.task} must be a list of Concurrency(...), Rate(...) and "
                f"Ordered(...), not {given!r}."
            )
        if len(given) > _MOST_LIMITS:
            raise ContractDefinitionError(
                f"The option limits of {self.task} has {len(given)} limits, and may have {_MOST_LIMITS}."
            )
        checked: dict[str, KeyedLimit] = {}
        unnamed: Counter[str] = Counter()
        for one in given:
            kind = "rate" if isinstance(one, Rate) else "order" if isinstance(one, Ordered) else "concurrency"
            slots = 1 if isinstance(one, Ordered) else one.limit
            if type(slots) is not int or not 0 < slots <= _LARGEST_LIMIT:
                self._refuse(one, f"limit must be a whole number from 1 to {_LARGEST_LIMIT:,}.")
            if isinstance(one, Ordered):
                self._check_ordered(one)
            if isinstance(one, Rate):
                self._check_seconds(one, "per")
            if one.name is None:
                unnamed[kind] += 1
            elif not (
                isinstance(one.name, str) and one.name.isprintable() and 0 < len(one.name) <= _LONGEST_NAME
            ):
                self._refuse(one, f"name must be a text of 1 to {_LONGEST_NAME} printable characters.")
            # Not its numbers or its arguments' names: with those changed it is still the same limit.
            identity = ascii([kind, one.name] if one.name else [kind, self.task, unnamed[kind]])
            prefix = ordering.PREFIX if kind == "order" else ""
            limit_id = (prefix + hashlib.sha256(identity.encode()).hexdigest())[:ID_LENGTH]
            if limit_id in checked:
                self._refuse(one, f"another {kind} limit of the task has that name. Give each its own.")
            per = float(one.per) if isinstance(one, Rate) else None
            checked[limit_id] = KeyedLimit(
                Limit(limit_id, one.name or self.task, slots, per), self._check_by(one)
            )
        return list(checked.values())

    def _check_ordered(self, one: Ordered) -> None:
        if one.on_failure not in ("hold", "skip"):
            self._refuse(one, 'on_failure must be "hold" or "skip".')
        if self.ordered is not None:
            self._refuse(one, f"it has {self.ordered!r} already, and a task can keep only one order.")
        self.ordered = one

    def _check_seconds(self, option: Any, field: str, *, optional: bool = False) -> None:
        value = getattr(option, field)
        if not (
            (optional and value is None)
            or (type(value) in (int, float) and 0.001 <= value <= _LONGEST_SECONDS)
        ):
            self._refuse(option, f"{field} must be a number of seconds, from 0.001 up to a year.")

    def _check_by(self, option: Any) -> tuple[Steps, ...]:
        if not (
            isinstance(option.by, list | tuple) and all(isinstance(name, str) and name for name in option.by)
        ):
            self._refuse(
                option, 'by must be a list of argument names or JSON Pointers, as in by=["order_id"].'
            )
        places = tuple(split_pointer(name) if name.startswith("/") else (name,) for name in option.by)
        for argument, *_ in places:
            if not self.function.takes(argument):
                near = difflib.get_close_matches(argument, self.function.names, 1)
                advice = f" Did you mean {near[0]!r}?" if near else ""
                if "." in argument:
                    pointer = "/" + argument.replace(".", "/")
                    advice = f" For a part of an argument, write a JSON Pointer: {pointer!r}."
                self._refuse(option, f"its function does not take {argument!r}.{advice}")
        return places


def declare(cls: Any, app: Any, name: str, run: Callable[..., Any], function: Function) -> FlowControl:
    flow = FlowControl(name, run, function, cls.unique, cls.limits)
    if flow.ordered and flow.ordered.on_failure == "hold" and not getattr(cls, "dead_letter", True):
        raise ContractDefinitionError(
            f"{name} has {flow.ordered!r} and dead_letter=False, but it is the dead letter that holds a key. "
            'Remove that option, or write on_failure="skip".'
        )
    # If no broker is set yet, the first enqueue and the worker's start look again.
    broker = app.conf.broker_transport or app.conf.broker_write_url
    if broker and not (names_this_package(broker) or app.conf.task_always_eager):
        raise needs_our_broker(name, options_of(flow))
    shared = vars(app).setdefault(_SHARED, {})
    for limit, by in flow.limits:
        first, *theirs = shared.setdefault(limit.id, (name, limit, len(by)))
        if first != name and theirs != [limit, len(by)]:
            raise ContractDefinitionError(
                f"{name} and {first} share the limit {limit.name!r} in their option limits, but do not "
                "agree on it. Give both the same limit and per, and as many names in by."
            )
    surround(cls, "__call__", _call_unless_mapped)
    return flow


def refuse_map(task: Any) -> None:
    """``task`` is what a map is to call, or None if this app lacks it."""
    if flow := getattr(task, FLOW_CONTROL, None):
        raise ConfigurationError(
            f"{task.name} has {options_of(flow)}, which map, starmap and chunks would go round: they call "
            "it many times within one message. Use a group, which sends a message for each call."
        )


def _call_unless_mapped(function: Any, task: Any, args: Any, kwargs: Any) -> Any:
    """For a map whose producer lacked the task's code."""
    if current_task and current_task.name in signatures.MAPS:
        target = signatures.map_target(current_task.request.kwargs)["task"]
        if task.app.tasks.get(target) is task or target in task.previous_names:
            refuse_map(task)
    return function(*args, **kwargs)


def options_of(flow: FlowControl) -> str:
    return "the option limits" if flow.unique is None else "the option unique"


def needs_our_broker(task: str, option: str) -> ConfigurationError:
    return ConfigurationError(
        f"{task} has {option}, which needs a workhorse:// broker, and this app has another."
    )


def limits_of(app: Any) -> list[Limit]:
    flows = (getattr(task, FLOW_CONTROL, None) for task in app.tasks.values())
    return list({one.limit.id: one.limit for flow in flows if flow for one in flow.limits}.values())


def ordered_tasks_of(app: Any) -> list[ordering.OrderedTask]:
    return [
        ordering.OrderedTask(name, one.limit.id, flow.ordered.on_failure == "skip")
        for task in app.tasks.values()
        if (flow := getattr(task, FLOW_CONTROL, None)) and flow.ordered
        for one in flow.limits
        if one.limit.id.startswith(ordering.PREFIX)
        for name in dict.fromkeys([task.name, *names_of(task)])
    ]
