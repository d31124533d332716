"""The source of a contract, from a function's signature and type hints."""

import inspect
import json
import keyword
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Any

from celery_workhorse.contracts import canonical, hint_changes, hints
from celery_workhorse.contracts.hint_changes import Parameters

_SOUNDS_SECRET = re.compile("passw|secret|token|credential|(api|private|access)_?key", re.IGNORECASE)
_WIDTH = 88
_RESULT = "the result"

# ``contracts check`` refuses a step that still has this.
UNFINISHED = 'raise NotImplementedError("Complete the lines below, and delete this one.")'

_IMPORT = "from celery_workhorse import Contract, Version"
_UNENFORCED = ["    # Logs what it would refuse, and lets it pass. Remove this once the log stays quiet."]
_UNENFORCED += ["    enforce=False,", ")"]


def first_contract(function: Callable[..., Any], advice: Sequence[str]) -> str:
    """``advice`` becomes the first comment."""
    return "\n".join([_IMPORT, "", *_one_version("CONTRACT", function, advice)])


def contract_for_change(before: Parameters, function: Callable[..., Any], advice: Sequence[str]) -> str:
    """Version 1 describes the calls of ``before``, and version 2 those of the function."""
    after = Parameters(inspect.signature(function), hints.of_parameters(function).schemas)
    options, notes = _described(function)
    lines, names = [], []
    for name, source, target, (start, end) in (
        ("migrate", before, after, (1, 2)),
        ("downgrade", after, before, (2, 1)),
    ):
        body = list(_step(source, target))
        names.append(name if body else "unchanged")
        if body:
            docstring = f'"""From a call of version {start} to one of version {end}."""'
            lines += ["", f"def {name}(payload):"]
            lines += [*(f"    {line}" for line in (docstring, UNFINISHED, *body, "return payload")), ""]
    # A downgraded call has only keywords, which a worker without the contract passes as they are.
    by_position = (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL)
    takes_keywords = not any(p.kind in by_position for p in before.signature.parameters.values())
    current = ["    # The workers of the release before can run these calls. Remove this once they are gone."]
    return "\n".join(
        [
            *[_IMPORT + ", unchanged" * ("unchanged" in names), "", *lines, *[""] * bool(lines)],
            *_comments([*advice, *notes]),
            "CONTRACT = Contract(",
            *_version(1, _options(before)),
            *_version(2, options, [f"migrate={names[0]}", f"downgrade={names[1]}"]),
            *([*current, "    current=1,"] if takes_keywords else []),
            *_UNENFORCED,
        ]
    )


def module_of_contracts(module: str, functions: Mapping[str, Callable[..., Any]]) -> str:
    """A first contract for each task, by its name."""
    lines = [*_comments([f"Contracts for the tasks of {module}."]), "", _IMPORT, ""]
    entries: dict[str, str] = {}
    for task, function in functions.items():
        name = unused_name(task.rpartition(".")[2].upper(), [*entries, "TASK_ANNOTATIONS"])
        entries[name] = f'    {_source(task)}: {{"contract": {name}}},'
        lines += [*_one_version(name, function, [f"For {task}."]), ""]
    return "\n".join([*lines, "TASK_ANNOTATIONS = {", *entries.values(), "}", ""])


def package_of_contracts(modules: Sequence[str]) -> str:
    return "\n".join(
        [
            "# Set Celery's task_annotations to TASK_ANNOTATIONS. Celery takes only the first mapping that",
            "# names a task, so merge any annotations that the app already has into this one.",
            "",
            *["from . import (", *(f"    {module}," for module in modules), ")", ""],
            *["TASK_ANNOTATIONS = {", *(f"    **{module}.TASK_ANNOTATIONS," for module in modules), "}", ""],
        ]
    )


def unused_name(text: str, taken: Sequence[str]) -> str:
    name = re.sub(r"[^A-Za-z0-9_]|^(?=[0-9]|$)", "_", text)
    while name in taken or keyword.iskeyword(name):
        name += "_"
    return name


def is_unfinished(step: Callable[..., Any] | None) -> bool:
    try:
        return step is not None and UNFINISHED.split('"')[1] in inspect.getsource(step)
    except (OSError, TypeError):
        return False


def _one_version(name: str, function: Callable[..., Any], advice: Sequence[str]) -> list[str]:
    options, notes = _described(function)
    return [*_comments([*advice, *notes]), f"{name} = Contract(", *_version(1, options), *_UNENFORCED]


def _comments(lines: Sequence[str]) -> list[str]:
    # A line break in a task's name must not end the comment.
    return [f"# {line if line.isprintable() else ascii(line)}" for line in lines]


def _version(number: int, options: Mapping[str, Any], steps: Sequence[str] = ()) -> list[str]:
    given = [f"{name}={_source(value, 8, len(name) + 1)}" for name, value in options.items() if value]
    return ["    Version(", *(f"        {line}," for line in (number, *given, *steps)), "    ),"]


def _described(function: Callable[..., Any]) -> tuple[dict[str, Any], list[str]]:
    """The options of a version, and notes on what they leave open."""
    signature, found = inspect.signature(function), hints.of_parameters(function)
    result = hints.of_result(function, _RESULT)
    options = _options(Parameters(signature, found.schemas), result.schemas.get(_RESULT, {}))
    causes = {**found.unreadable, **result.unreadable}
    notes = [
        f"Anything passes as {name}: {causes.get(name, 'it has no type hint')}."
        for name in (*signature.parameters, *result.unreadable)
        if name not in found.schemas
    ]
    notes += [
        f"{name} sounds secret. If it is, list it in sensitive_payload_keys."
        for name in options["payload"]["properties"]
        if _SOUNDS_SECRET.search(name) and name not in options["sensitive_payload_keys"]
    ]
    return options, notes


def _options(parameters: Parameters, result: hints.Document | None = None) -> dict[str, Any]:
    definitions: hints.Document = {}
    payload: hints.Document = {"type": "object", "properties": {}, "required": []}
    others: Any = False
    order = []
    for name, parameter in parameters.signature.parameters.items():
        schema = hints.move_definitions(parameters.hints.get(name, {}), definitions)
        if parameter.kind is parameter.VAR_KEYWORD:
            others = schema or True
        elif parameter.kind is parameter.VAR_POSITIONAL:
            payload["properties"][name] = {"type": "array", "items": schema}
            order.append(f"*{name}")
        else:
            payload["properties"][name] = schema
            payload["required"] += [name] * _is_required(parameter)
            order += [name] * (parameter.kind is not parameter.KEYWORD_ONLY)
    payload.update({"additionalProperties": others, **({"$defs": definitions} if definitions else {})})
    return {
        "payload": payload,
        "result": result,
        # Spelled out, because the function's signature will move on while this version stays.
        "parameters": order,
        "sensitive_payload_keys": sorted(canonical.secret_keys(payload)),
        "sensitive_result_keys": sorted(canonical.secret_keys(result or {}) - {""}),
    }


def _is_required(parameter: Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL


def _step(source: Parameters, target: Parameters) -> Iterator[str]:
    """The lines that turn a payload of one into a payload of the other, with ... for what is not known."""
    old, new = (
        {name: p for name, p in side.signature.parameters.items() if p.kind is not p.VAR_KEYWORD}
        for side in (source, target)
    )
    renamed = {
        was: name
        for was, name in zip(old, new, strict=False)
        if was not in new and name not in old and old[was].kind is new[name].kind
    }

    def if_given(name: str, line: str) -> list[str]:
        required = name in old and _is_required(old[name])
        return [line] if required else [f"if {_source(name)} in payload:", f"    {line}"]

    for name in old:
        if name in renamed:
            line = f"payload[{_source(renamed[name])}] = payload.pop({_source(name)})  # if it was renamed"
            yield from if_given(name, line)
        elif name not in new:
            yield f"payload.pop({_source(name)}, None)"
    for name, parameter in new.items():
        was = old.get(next((was for was in renamed if renamed[was] == name), name))
        if _is_required(parameter) and not (was and _is_required(was)):
            yield f"payload.setdefault({_source(name)}, ...)" if was else f"payload[{_source(name)}] = ..."
    for name, narrowing in hint_changes.changes(source, target):
        if narrowing and name in new:
            yield from if_given(name, f"payload[{_source(name)}] = ...  # {narrowing}")
    if len(old) < len(source.signature.parameters) and len(new) == len(target.signature.parameters):
        yield f"payload = {{name: payload[name] for name in {_source(list(new))} if name in payload}}"


def _source(value: Any, indent: int = 0, lead: int | None = None) -> str:
    """A Python literal as a formatter would lay it out. Without the width that ``lead``s it, on one line."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, dict | list):
        return repr(value)
    start, end = "{}" if isinstance(value, dict) else "[]"
    keys = [f"{_source(key)}: " for key in value] if isinstance(value, dict) else [""] * len(value)
    items = list(zip(keys, value.values() if isinstance(value, dict) else value, strict=True))
    flat = start + ", ".join(key + _source(item) for key, item in items) + end
    if lead is None or indent + lead + len(flat) < _WIDTH:
        return flat
    lines = [f"{' ' * (indent + 4)}{key}{_source(item, indent + 4, len(key))}," for key, item in items]
    return "\n".join([start, *lines, " " * indent + end])
