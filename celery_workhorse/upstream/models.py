"""Celery's ``pydantic=True`` dumps a returned model inside the task's function, where no hook sees it."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import celery.app.base

from celery_workhorse.upstream.wrapping import wrap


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

        return original(**{**given, "task_fun": converting})

    wrap(celery.app.base, "pydantic_wrapper", pydantic_wrapper)
