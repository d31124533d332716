"""Prints what importing and using this package changes in Celery and Kombu, and what the table lists."""

import contextlib
import importlib
import json
import logging
import pkgutil
import sys
import warnings

import celery
import click
import kombu
from celery.utils.dispatch import Signal
from kombu.transport import TRANSPORT_ALIASES

LIBRARIES = ("amqp", "billiard", "celery", "kombu", "vine")


def import_all(package, skipped=()):
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        if module.name.rpartition(".")[2] not in ("__main__", *skipped):
            imported = import_if_possible(module.name)
            if imported and module.ispkg:
                import_all(imported, skipped)


def import_if_possible(name):
    if name.startswith("celery_workhorse"):
        return importlib.import_module(name)
    # Many transports and backends need a library that is not installed.
    with contextlib.suppress(Exception):
        return importlib.import_module(name)


def owners():
    """Every module of the libraries, and every class in one."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in LIBRARIES:
            yield module
            for value in list(vars(module).values()):
                if issubclass(type(value), type) and value.__module__.partition(".")[0] in LIBRARIES:
                    yield value


def contents(value):
    """What can change inside a value while it stays the same object."""
    kind = type(value)
    if issubclass(kind, Signal):
        return list(value.receivers)
    if issubclass(kind, logging.Logger):
        return [*value.filters, *value.handlers]
    if issubclass(kind, click.Command):
        return list(value.params)
    if issubclass(kind, dict):
        return [part for item in dict.items(value) for part in item]
    return list(value) if kind in (list, set) else []


def snapshot():
    return {
        (owner, name): [value, *contents(value)]
        for owner in owners()
        for name, value in list(vars(owner).items())
        if name not in ("__builtins__", "__warningregistry__", "__annotations__", "_abc_impl")
    }


def full_name(owner, name):
    """A container or a logger that several modules import is named once, by the object itself."""
    value = vars(owner).get(name)
    if issubclass(type(value), Signal | click.Command | logging.Logger | dict | set | list):
        return names.setdefault(id(value), f"{owner.__name__}.{name}")
    return f"{getattr(owner, '__module__', '')}:{owner.__name__}.{name}"


names = {}

warnings.simplefilter("ignore")
import_all(celery, skipped=("contrib", "eventlet", "gevent"))
import_all(kombu)
# Importing it registers a reducer, whoever does it.
importlib.import_module("billiard.sharedctypes")
# Both packages fill in their own names at first use.
for package in (celery, kombu):
    for name in package.__all__:
        getattr(package, name, None)
# Kombu has loaded this module through its entry point. Undo that, so that its change is seen too.
del TRANSPORT_ALIASES["workhorse"], sys.modules["celery_workhorse.scheme"]
# The same for the one that the `celery` command has loaded.
for command in ("worker", "beat"):
    sys.modules["celery.bin.celery"].celery.commands[command].params.pop()
del sys.modules["celery_workhorse.cli"]
before = snapshot()

import celery_workhorse  # noqa: E402
from celery_workhorse.patches import patching  # noqa: E402
from tests.upstream import tables  # noqa: E402

import_all(celery_workhorse, skipped=("apps",))
with celery_workhorse.publish_on(None):
    pass

after = snapshot()
known = {owner for owner, _ in before}
changed = {
    full_name(owner, name)
    for owner, name in before.keys() | after.keys()
    if owner in known
    and list(map(id, before.get((owner, name), []))) != list(map(id, after.get((owner, name), [])))
}

listed = set()
for patch in tables.ALL:
    for target in patch.targets:
        if patch.optional and target.startswith("flower"):
            continue
        owner, name = patching.locate(target)
        if patch.optional and name not in vars(owner):
            continue
        listed.add(full_name(owner, name))
        if patch.how is patching.wrap_with_overrides:
            listed.add(full_name(owner, "__init_subclass__"))
            subclasses = [cls for cls in known if isinstance(cls, type) and issubclass(cls, owner)]
            listed.update(full_name(cls, name) for cls in subclasses if name in vars(cls))

print(json.dumps({"changed": sorted(changed), "listed": sorted(listed)}))
