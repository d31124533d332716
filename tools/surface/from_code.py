"""The part of the surface that the code shows: names, signatures, settings, commands and fixtures."""

import ast
import dataclasses
import importlib
import importlib.util
import inspect
import re
from importlib import metadata
from pathlib import Path

import click

import celery_workhorse

PACKAGE = celery_workhorse.__name__

# As in docs/reference.md. None stands for the module's __all__.
MODULES = {
    PACKAGE: None,
    f"{PACKAGE}.aio": None,
    f"{PACKAGE}.beat": None,
    f"{PACKAGE}.contrib.django": None,
    f"{PACKAGE}.contrib.django.apps": ["WorkhorseConfig"],
    f"{PACKAGE}.contrib.sentry": None,
    f"{PACKAGE}.dashboard": None,
    f"{PACKAGE}.testing": None,
}

# Any other string in the source that is spelt like a setting, and is no metric, is taken for a setting.
_NOT_SETTINGS = {
    "workhorse_hidden",
    "workhorse_imported",
    "workhorse_parameters",
    "workhorse_reprs",
    "workhorse_attempt",
    "workhorse_call",
    "workhorse_checkpointed",
    "workhorse_control",
    "workhorse_csrf",
    "workhorse_limit_keys",
    "workhorse_mapping",
    "workhorse_measured",
    "workhorse_notice",
    "workhorse_pydantic_options",
    "workhorse_redacted",
    "workhorse_selection",
    "workhorse_task_fields",
    "workhorse_test",
    "workhorse_unique",
}

_IN_LAST_RELEASE = {
    "db.options": "store.options",
    "operations.importing.report": "admin.importing.report",
    "operations.text": "admin.text",
}

_SPECIAL_METHODS = {"__call__", "__enter__", "__exit__", "__aenter__", "__aexit__"}
_ENTRY_POINT_GROUPS = ("celery.commands", "celery.result_backends", "pytest11")


def internal(name):
    """A module of this code, or its counterpart in the last release."""
    if not importlib.util.find_spec(f"{PACKAGE}.db"):
        name = _IN_LAST_RELEASE[name]
    return importlib.import_module(f"{PACKAGE}.{name}")


def python_names():
    for module_name, names in MODULES.items():
        # The last release lacks the later ones.
        if importlib.util.find_spec(module_name):
            module = importlib.import_module(module_name)
            for name in names or module.__all__:
                yield from describe(f"python {module_name}.{name}", getattr(module, name))


def describe(subject, value):
    yield subject
    if inspect.isclass(value):
        yield from _class(subject, value)
    elif callable(value):
        yield from _signature(subject, inspect.signature(value).parameters.values())
        if inspect.iscoroutinefunction(value):
            yield f"{subject}: await is required"


def _class(subject, cls):
    ours = [base for base in cls.__mro__ if _is_ours(base, cls)]
    foreign = [base for base in cls.__mro__ if base not in ours]
    for base in cls.__mro__[1:-1]:
        if not base.__name__.startswith("_") and base is not BaseException:
            yield f"{subject}: inherits from {base.__name__}"
    has_constructor = any("__init__" in vars(base) or "__new__" in vars(base) for base in ours)
    parameters = inspect.signature(cls).parameters.values() if has_constructor else ()
    yield from _signature(subject, parameters)
    if issubclass(cls, Exception):
        # A stored result names the module.
        yield f"{subject}: is defined in {cls.__module__}"
        sample = cls(*("x" for parameter in parameters if _is_required(parameter)))
        yield from (f"{subject}: has {field}" for field in vars(sample) if not field.startswith("_"))
    members = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    for name in members:
        is_public = not name.startswith("_") or name in _SPECIAL_METHODS
        # What it overrides stays, whether or not it does.
        if not is_public or any(_has_of_its_own(base, name) for base in foreign):
            continue
        member = getattr(cls, name, None)
        if inspect.isroutine(member) and name not in _SPECIAL_METHODS:
            takes_self = inspect.isfunction(inspect.getattr_static(cls, name))
            yield from describe(f"{subject}.{name}", member.__get__(cls) if takes_self else member)
        else:
            yield f"{subject}: has {name}"


def _is_ours(base, cls):
    return base.__module__.partition(".")[0] == cls.__module__.partition(".")[0]


def _has_of_its_own(base, name):
    """A patch may have given it one of ours."""
    home = getattr(inspect.getattr_static(base, name, None), "__module__", None)
    return hasattr(base, name) and not str(home).startswith("celery_workhorse.")


def _is_required(parameter):
    variable = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not variable


def _signature(subject, parameters):
    for position, parameter in enumerate(parameters, 1):
        kind, name = parameter.kind, parameter.name
        if kind is parameter.VAR_POSITIONAL:
            yield f"{subject}: takes any arguments from position {position}"
        elif kind is parameter.VAR_KEYWORD:
            yield f"{subject}: takes any keyword"
        else:
            if kind is not parameter.KEYWORD_ONLY:
                yield f"{subject}: {name} at position {position}"
            if kind is not parameter.POSITIONAL_ONLY:
                yield f"{subject}: {name} by keyword"
            if _is_required(parameter):
                yield f"{subject}: {name} is required"
            else:
                yield f"{subject}: {name} defaults to {_shown(parameter.default)}"


def _shown(default):
    return re.sub(" at 0x[0-9a-f]+", "", repr(default))


def settings(metrics):
    for path in Path(celery_workhorse.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Constant) and isinstance(text := node.value, str):
                if re.fullmatch("workhorse(_[a-z]+)+", text) and text not in _NOT_SETTINGS | metrics:
                    yield f"setting {text}"
                elif re.fullmatch("WORKHORSE(_[A-Z]+)+", text):
                    yield f"variable {text}"


def transport_options():
    Options = internal("db.options").Options
    for field in dataclasses.fields(Options):
        yield f"transport-option {field.name}"
        yield f"transport-option {field.name}: defaults to {getattr(Options(), field.name)!r}"


def packaging():
    distribution = metadata.distribution("celery-workhorse")
    yield from (f"extra {name}" for name in distribution.metadata.get_all("Provides-Extra"))
    for point in distribution.entry_points:
        if point.group in _ENTRY_POINT_GROUPS:
            yield f"entry-point {point.group} {point.name}"


def fixtures():
    plugin = entry_point("pytest11")
    for name, value in vars(plugin).items():
        if not name.startswith("_") and "fixture" in type(value).__name__.lower():
            yield f"fixture {name}"


def entry_point(group):
    (point,) = metadata.entry_points(group=group, name="workhorse")
    return point.load()


def all_commands(command, words=()):
    """Each command and group, with the words that follow ``celery workhorse``."""
    yield words, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from all_commands(command.get_command(context, name), (*words, name))


def commands(root):
    for words, command in all_commands(root):
        subject = " ".join(("command workhorse", *words))
        yield subject
        arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
        for parameter in command.params:
            is_argument = parameter in arguments
            names = [f"argument {arguments.index(parameter) + 1}"] if is_argument else parameter.opts
            for name in (*names, *parameter.secondary_opts):
                yield from (f"{subject}: {name} {fact}" for fact in _parameter(parameter))


def options_of_celerys_commands():
    from celery.bin.celery import celery

    for name, command in celery.commands.items():
        for option in command.params:
            if name != "workhorse" and getattr(option.callback, "__module__", "").startswith(PACKAGE):
                yield from (f"command {name}: {option.opts[0]} {fact}" for fact in _parameter(option))


def _parameter(parameter):
    is_flag = getattr(parameter, "is_flag", False)
    yield "is a flag" if is_flag else "takes a value"
    if parameter.required:
        yield "is required"
    if parameter.multiple or parameter.nargs == -1:
        yield "may be repeated"
    if not is_flag and isinstance(parameter.default, str | int | float):
        yield f"defaults to {parameter.default!r}"
    yield from (f"may be {choice}" for choice in getattr(parameter.type, "choices", ()))
