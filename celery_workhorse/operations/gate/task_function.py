"""Whether a task's function would take a call's arguments, found out without calling it."""

import ast
import inspect
import textwrap
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from celery import Task

from celery_workhorse.contracts.partial_calls import holds_pending
from celery_workhorse.task import instances
from celery_workhorse.task.strategies import own_strategy

# Their wrappers are known to pass every argument on.
_TRUSTED_PACKAGES = ("celery", "celery_workhorse")

_CHANGING_METHODS = {
    "append",
    "clear",
    "extend",
    "insert",
    "pop",
    "popitem",
    "remove",
    "setdefault",
    "update",
}

HIDDEN = "a decorator without functools.wraps hides its function"

# Most calls of a task have one of a few shapes, and binding takes a seventh of the gate's time.
_REMEMBERED_SHAPES = 100


class TaskFunction:
    def __init__(self, task: Any) -> None:
        # Why a call that has no ``problem`` may fail all the same.
        self.doubt: str | None = None
        # None if nothing can be said about the arguments.
        self._signature: inspect.Signature | None = None
        self._parsers = instances.parsers_of_task(task)
        if hook := own_strategy(type(task)) or _hook_that_changes_arguments(type(task)):
            self.doubt = f"{hook} decides what its function gets"
        else:
            self._signature = self._innermost_signature(task)
        if self.doubt:
            self._parsers = {}
        # For each call that has fitted: its number of positional arguments, and its keywords.
        self._fitting: set[tuple[Any, ...]] = set()
        parameters = self._signature.parameters.values() if self._signature else ()
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        # Python passes a keyword of such a name to **kwargs, but Signature.bind may refuse it.
        self._shadowed = {p.name for p in parameters if takes_any and p.kind is p.POSITIONAL_ONLY}

    def _innermost_signature(self, task: Any) -> inspect.Signature:
        """That of the function, or of the first decorator which does not just pass its arguments on."""
        layer, is_bound = task.run, False
        while True:
            if inspect.ismethod(layer):
                layer, is_bound = layer.__func__, True
            if not hasattr(layer, "__wrapped__"):
                if _hides_a_function(layer):
                    self.doubt = HIDDEN
                break
            if not _passes_arguments_on(layer):
                self.doubt = "a decorator may change its arguments"
                break
            layer = layer.__wrapped__
        return inspect.signature(types.MethodType(layer, task) if is_bound else layer, follow_wrapped=False)

    def problem(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
        """Why the call would raise before the function's first line. It may quote a keyword, but no value."""
        if self._signature is None:
            return None
        shape = (len(args), *kwargs)
        if shape in self._fitting:
            return None
        if self._shadowed:
            kwargs = {name: value for name, value in kwargs.items() if name not in self._shadowed}
        try:
            arguments = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            return str(error)
        if not self._parsers and len(self._fitting) < _REMEMBERED_SHAPES:
            self._fitting.add(shape)
        for name, parser in self._parsers.items():
            value = arguments.get(name)
            if value is not None and not holds_pending(value):
                try:
                    parser.validate(value)
                except Exception as error:
                    kind = parser.model if parser.needs_contract else parser.model.__name__
                    return f"{name!r} is not a valid {kind} ({type(error).__name__})"
        return None


def _hook_that_changes_arguments(cls: Any) -> str | None:
    for base in cls.__mro__[: cls.__mro__.index(Task)]:
        call, before_start = vars(base).get("__call__"), vars(base).get("before_start")
        if call and not _passes_arguments_on(call):
            return f"{base.__name__}.__call__"
        if before_start and not _is_trusted(before_start):
            definition = _definition(before_start)
            if definition and _changes(definition, {p.arg for p in definition.args.args[2:]}):
                return f"{base.__name__}.before_start"
    return None


def _is_trusted(function: Any) -> bool:
    # Not __module__, which functools.wraps overwrites.
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] in _TRUSTED_PACKAGES


def _hides_a_function(function: Any) -> bool:
    if _is_trusted(function) or not getattr(function, "__closure__", None):
        return False
    if not any(p.kind is p.VAR_POSITIONAL for p in inspect.signature(function).parameters.values()):
        return False
    definition = _definition(function)
    return definition is None or bool(_forwarding_calls(definition))


def _passes_arguments_on(wrapper: Callable[..., Any]) -> bool:
    """Whether its source hands ``*args, **kwargs`` on with nothing added, removed or changed."""
    if _is_trusted(wrapper):
        return True
    definition = _definition(wrapper)
    if definition is None:
        return False
    own = definition.args
    if (
        not (own.vararg and own.kwarg)
        or own.kwonlyargs
        or _changes(definition, {own.vararg.arg, own.kwarg.arg})
    ):
        return False
    leading = [p.arg for p in (*own.posonlyargs, *own.args)]
    whole = [*leading, f"*{own.vararg.arg}", f"**{own.kwarg.arg}"]
    calls = _forwarding_calls(definition)
    for call in calls:
        passed = [ast.unparse(argument) for argument in (*call.args, *call.keywords)]
        # A method passes itself on by calling another method, as in self.run(*args, **kwargs).
        by_method = len(leading) == 1 and isinstance(call.func, ast.Attribute) and passed == whole[1:]
        if passed != whole and not by_method:
            return False
    return bool(calls)


def _forwarding_calls(definition: ast.FunctionDef) -> list[ast.Call]:
    calls = (node for node in ast.walk(definition) if isinstance(node, ast.Call))
    return [call for call in calls if any(isinstance(argument, ast.Starred) for argument in call.args)]


def _changes(definition: ast.FunctionDef, names: set[str]) -> bool:
    for node in ast.walk(definition):
        if isinstance(node, ast.Name | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            changed = node.value if isinstance(node, ast.Subscript) else node
        elif isinstance(node, ast.Attribute) and node.attr in _CHANGING_METHODS:
            changed = node.value
        else:
            continue
        if isinstance(changed, ast.Name) and changed.id in names:
            return True
    return False


def _definition(function: Any) -> ast.FunctionDef | None:
    try:
        # By its code object, because inspect would follow __wrapped__.
        (statement,) = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body
    except (AttributeError, OSError, SyntaxError, TypeError, ValueError):
        return None
    return statement if isinstance(statement, ast.FunctionDef) else None
