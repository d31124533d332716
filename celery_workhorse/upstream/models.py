"""Celery's ``pydantic=True`` parses arguments and dumps the result inside a closure, which has no hook.

It parses only an argument whose annotation is a model. A task with a contract also takes ``list[Item]``, a
dataclass and the like from its callers, so those are parsed here.
"""

import functools
import inspect
import sys
import typing
from collections.abc import Callable, Mapping
from typing import Any

import celery.app.base
from celery.utils.annotations import annotation_issubclass, get_optional_arg

from celery_workhorse.contracts.annotations import validator_of
from celery_workhorse.contracts.instances import Parser
from celery_workhorse.contracts.model_input import as_input
from celery_workhorse.contracts.model_layout import layout_of_class
from celery_workhorse.upstream.wrapping import wrap

# An attribute of a wrapped function: its ``_Parameters``.
_PARAMETERS = "workhorse_pydantic_options"

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def intercept_returned_model(convert: Callable[..., Any]) -> None:
    """``convert`` gets the app, the task's name, the model and the options for its dump."""

    def pydantic_wrapper(original: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        function, parameters = given["task_fun"], _Parameters(given)

        @functools.wraps(function)
        def converting(*args: Any, **kwargs: Any) -> Any:
            if parameters.has_contract():
                args, kwargs = parameters.parse_others(args, kwargs)
            result = parameters.function(*args, **kwargs)
            if not isinstance(result, sys.modules["pydantic"].BaseModel):
                return result
            return convert(given["app"], given["task_name"], result, given.get("dump_kwargs") or {})

        wrapper = usual = original(**{**given, "task_fun": converting})
        if parameters.variadic:
            # Celery would parse all of ``*items: Item`` together as one Item.
            item_by_item = original(**{**given, "task_fun": parameters.without_variadic_hints(converting)})

            @functools.wraps(usual)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return (item_by_item if parameters.has_contract() else usual)(*args, **kwargs)

        setattr(wrapper, _PARAMETERS, parameters)
        return wrapper

    wrap(celery.app.base, "pydantic_wrapper", pydantic_wrapper)


class _Parameters:
    """Those of one function. ``given`` has the arguments of Celery's ``pydantic_wrapper``."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given
        self.function = given["task_fun"]
        self._signature = inspect.signature(given["task_fun"])
        try:
            hints = typing.get_type_hints(given["task_fun"])
        except (NameError, AttributeError, TypeError):
            hints = {}
        parameters = self._signature.parameters
        self._annotations = {name: hints.get(name, one.annotation) for name, one in parameters.items()}
        self.variadic = {
            name
            for name, one in parameters.items()
            if one.kind in _VARIADIC and one.annotation is not one.empty
        }

    def has_contract(self) -> bool:
        task = self._given["app"].tasks.get(self._given["task_name"])
        return getattr(task, "_declared_contract", None) is not None

    @functools.cached_property
    def parsers(self) -> dict[str, Parser]:
        given, strict = self._given, self._given.get("strict", True)
        context = {
            **(given.get("context") or {}),
            "celery_app": given["app"],
            "celery_task_name": given["task_name"],
        }

        def validate(model: Any, data: Any) -> Any:
            return model.model_validate(data, strict=strict, context=dict(context))

        found = {}
        for name, annotation in self._annotations.items():
            model = get_optional_arg(annotation) or annotation
            if name not in self.variadic and annotation_issubclass(model, sys.modules["pydantic"].BaseModel):
                found[name] = Parser(model, functools.partial(validate, model))
            elif validator := validator_of(annotation, strict=strict, context=context):
                found[name] = Parser(annotation, validator, needs_contract=True)
        return found

    def parse_others(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The arguments that Celery leaves as plain data."""
        others = {name: parser for name, parser in self.parsers.items() if parser.needs_contract}
        if not others:
            return args, kwargs
        bound = self._signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            if name in others and name in self.variadic:
                bound.arguments[name] = _parse_each(others[name], value)
            elif name in others and value is not None:
                bound.arguments[name] = others[name].validate(value)
        return bound.args, bound.kwargs

    def without_variadic_hints(self, function: Any) -> Any:
        copy: Any = functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))
        copy.__annotations__ = {**function.__annotations__, **dict.fromkeys(self.variadic, Any)}
        copy.__signature__ = self._signature.replace(
            parameters=[
                one.replace(annotation=Any) if name in self.variadic else one
                for name, one in self._signature.parameters.items()
            ]
        )
        return copy


def _parse_each(parser: Parser, values: Any) -> Any:
    def parse(value: Any) -> Any:
        return parser.validate(as_input(value, layout_of_class(parser.model)))

    return {key: parse(values[key]) for key in values} if type(values) is dict else tuple(map(parse, values))


def parsed_arguments(run: Any) -> dict[str, Parser]:
    """The parser of each argument that has one. That of ``*name`` is for each of the items."""
    parameters: _Parameters | None = getattr(run, _PARAMETERS, None)
    if parameters is None:
        return {}
    return {"*" * (name in parameters.variadic) + name: one for name, one in parameters.parsers.items()}


def _function_cell(run: Any) -> Any:
    """Where Celery's own wrapper keeps the function, in a task that was made before this module's patch."""
    if getattr(run, "__globals__", None) is not vars(celery.app.base):
        return None
    return dict(zip(run.__code__.co_freevars, run.__closure__ or (), strict=True)).get("task_fun")


def without_pydantic(run: Any) -> Any:
    """The function that the app has written."""
    if parameters := getattr(run, _PARAMETERS, None):
        return parameters.function
    return cell.cell_contents if (cell := _function_cell(run)) else run


def wrap_inside_pydantic(run: Any, wrap_function: Callable[[Any], Any]) -> bool:
    """So that Celery dumps what the wrapper returns. False for a task without ``pydantic=True``."""
    if isinstance(parameters := getattr(run, _PARAMETERS, None), _Parameters):
        parameters.function = wrap_function(parameters.function)
    elif cell := _function_cell(run):
        cell.cell_contents = wrap_function(cell.cell_contents)
    else:
        return False
    return True


def dump_arguments(task: Any, args: Any, kwargs: Any) -> Any:
    """From 5.7 on, Celery dumps the models that it can read back, by the task's ``pydantic_dump_kwargs``."""
    dump = getattr(task, "_dump_pydantic_arguments", None)
    return (args, kwargs) if dump is None else dump(args, kwargs)
