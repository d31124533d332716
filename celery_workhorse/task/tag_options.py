"""Which arguments of a task are tags, by its option ``tags`` and the setting ``workhorse_tags``."""

import difflib
import inspect
from typing import Any, NamedTuple, NoReturn

from celery_workhorse.contracts import sensitive, tags
from celery_workhorse.contracts.binding import Function, Parameters, Payload
from celery_workhorse.contracts.errors import ContractDefinitionError
from celery_workhorse.contracts.pointers import Steps, split_pointer
from celery_workhorse.contracts.redaction.calls import WRAPPER_TASKS
from celery_workhorse.contracts.sensitive_names import Names, names_matching
from celery_workhorse.db import settings
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.task.flow_control import needs_our_broker
from celery_workhorse.task.registry import DECLARED, ContractRegistry
from celery_workhorse.upstream.opt_in import names_this_package

_FORM = 'a list of argument names or JSON Pointers, as in ["order_id", "/order/customer"]'


class TaggedArguments(NamedTuple):
    # Where in the payload each tag's value is, by the tag's name.
    places: dict[str, Steps]
    parameters: Parameters | None
    defaults: Payload


def tagged_arguments(registry: ContractRegistry, name: str) -> TaggedArguments | None:
    """None for a task that has none. Without its code, only the setting applies."""
    task = registry.tasks.get(name)
    key = name if task is not None else None
    try:
        found: TaggedArguments | None = registry.tagged_arguments[key]
    except KeyError:
        found = registry.tagged_arguments[key] = _read(registry.app, task, task and task.run)
    return found


def check_class(cls: Any) -> None:
    """As a task is defined."""
    app, run = cls._app, inspect.getattr_static(cls, "run")
    _read(app, cls, run.__get__(cls, cls) if hasattr(run, "__get__") else run)
    # If no broker is set yet, the first enqueue looks again.
    broker = app.conf.broker_transport or app.conf.broker_write_url
    if cls.tags and broker and not (names_this_package(broker) or app.conf.task_always_eager):
        raise needs_our_broker(cls.name, "the option tags")


def check_app(app: Any) -> None:
    """As a worker starts. An app that has only the URL defines its tasks before this package is loaded."""
    for name in list(app.tasks):
        tagged_arguments(ContractRegistry.of(app), name)


def _read(app: Any, task: Any, run: Any) -> TaggedArguments | None:
    names = names_matching(settings.sensitive_keys(app.conf))
    everywhere = _places(
        app.conf.get("workhorse_tags"), names, "The setting workhorse_tags", ConfigurationError
    )
    if task is None:
        return TaggedArguments(everywhere, None, {}) if everywhere else None
    subject = f"The option tags of {task.name or task.__name__}"
    own = _places(getattr(task, "tags", None), names, subject, ContractDefinitionError)
    if not (own or everywhere) or task.name in WRAPPER_TASKS:
        return None
    contract = getattr(task, DECLARED, None)
    function = contract.function if contract else Function(run)
    marked = contract.sensitive.payload if contract else frozenset()
    for name, steps in own.items():
        if not function.takes(steps[0]):
            near = difflib.get_close_matches(steps[0], function.names, 1)
            advice = f" Did you mean {near[0]!r}?" if near else ""
            raise ContractDefinitionError(
                f"{subject} has {steps[0]!r}, which its function does not take.{advice}"
            )
        if sensitive.covers(marked, steps):
            _refuse_sensitive(subject, name, ContractDefinitionError)
    places = own | {
        name: steps
        for name, steps in everywhere.items()
        if name not in own and function.takes(steps[0]) and not sensitive.covers(marked, steps)
    }
    parameters = inspect.signature(run).parameters.values()
    defaults = {one.name: one.default for one in parameters if one.default is not one.empty}
    return TaggedArguments(places, function.parameters, defaults) if places else None


def _places(given: Any, names: Names, subject: str, error: type[Exception]) -> dict[str, Steps]:
    if given is None:
        return {}
    if not isinstance(given, list | tuple) or any(map(sensitive.key_problem, given)):
        raise error(f"{subject} must be {_FORM}, not {given!r}.")
    if len(given) > tags.MOST_TAGS:
        raise error(f"{subject} has {len(given)} tags, and a call may have {tags.MOST_TAGS}.")
    places: dict[str, Steps] = {}
    for key in given:
        steps = split_pointer(sensitive.as_pointer(key))
        if not tags.is_name(name := steps[-1]):
            raise error(f"{subject} has {key!r}, but {tags.NAME_RULE}.")
        if any(map(names.match, steps)):
            _refuse_sensitive(subject, name, error)
        if places.setdefault(name, steps) != steps:
            raise error(f"{subject} has two tags called {name!r}. A tag is called by its last part.")
    return places


def _refuse_sensitive(subject: str, name: str, error: type[Exception]) -> NoReturn:
    raise error(f"{subject} has {name!r}, which is sensitive. A tag is stored and shown in plain text.")
