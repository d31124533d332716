"""Celery's ``pydantic=True`` parses arguments and dumps the result inside a closure, which has no hook."""

import functools
import inspect
import sys
import typing
from collections.abc import Callable
from typing import Any

import celery.app.base
from celery.utils.annotations import annotation_issubclass, get_optional_arg

from celery_workhorse.upstream.wrapping import wrap

# An attribute of a wrapped function: the arguments that Celery's ``pydantic_wrapper`` was given.
_OPTIONS = "workhorse_pydantic_options"


def intercept_returned_model(convert: Callable[..., Any]) -> None:
    """``convert`` gets the app, the task's name, the model and the options for its dump."""

    def pydantic_wrapper(original: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        function = given["task_fun"]

        @functools.wraps(function)
        def converting(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            if not isinstance(result, sys.modules["pydantic"].BaseModel):
                return result
            return convert(given["app"], given["task_name"], result, given.get("dump_kwargs") or {})

        wrapper = original(**{**given, "task_fun": converting})
        setattr(wrapper, _OPTIONS, given)
        return wrapper

    wrap(celery.app.base, "pydantic_wrapper", pydantic_wrapper)


def parsed_arguments(run: Any) -> dict[str, tuple[Any, Callable[[Any], Any]]]:
    """For each argument that Celery turns into a model: that model, and a function that does the same."""
    given = getattr(run, _OPTIONS, None)
    if given is None:
        return {}
    function = given["task_fun"]
    try:
        hints = typing.get_type_hints(function)
    except (NameError, AttributeError, TypeError):
        hints = {}
    context = {
        **(given.get("context") or {}),
        "celery_app": given["app"],
        "celery_task_name": given["task_name"],
    }

    def validate(model: Any, data: Any) -> Any:
        return model.model_validate(data, strict=given.get("strict", True), context=dict(context))

    found: dict[str, tuple[Any, Callable[[Any], Any]]] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        annotation = hints.get(name, parameter.annotation)
        model = get_optional_arg(annotation) or annotation
        if annotation_issubclass(model, sys.modules["pydantic"].BaseModel):
            found[name] = model, functools.partial(validate, model)
    return found


def dump_arguments(task: Any, args: Any, kwargs: Any) -> Any:
    """From 5.7 on, Celery dumps the models that it can read back, by the task's ``pydantic_dump_kwargs``."""
    dump = getattr(task, "_dump_pydantic_arguments", None)
    return (args, kwargs) if dump is None else dump(args, kwargs)
