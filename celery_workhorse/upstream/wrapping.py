"""Wrapping Celery's methods where it offers no hook, or only a signal, which cannot refuse anything."""

import functools
from collections.abc import Callable
from typing import Any

# Takes the wrapped function, then that function's own arguments.
Wrapper = Callable[..., Any]


def wrap(owner: Any, name: str, wrapper: Wrapper) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def on_subclass(base: Any, callback: Callable[[Any], None]) -> None:
    """Call back with each class that is derived from ``base`` from now on."""
    own = vars(base).get("__init_subclass__")

    def __init_subclass__(cls: Any, /, **options: Any) -> None:
        (own.__get__(None, cls) if own else super(base, cls).__init_subclass__)(**options)
        callback(cls)

    base.__init_subclass__ = classmethod(__init_subclass__)


def surround(cls: Any, name: str, wrapper: Wrapper) -> None:
    """Wrap a method for one class. An inherited one is looked up at each call, as a worker replaces it."""
    own = vars(cls).get(name)
    if getattr(own, "surrounded", False):
        return

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        inner = getattr(super(cls, self), name) if own is None else own.__get__(self, type(self))
        return wrapper(inner, self, args, kwargs)

    method.__name__ = name
    method.surrounded = True  # type: ignore[attr-defined]
    method.replaces = own  # type: ignore[attr-defined]
    setattr(cls, name, method)


def surround_inside(cls: Any, name: str, wrapper: Wrapper) -> None:
    """Like ``surround``, which may then put one more wrapper around this one."""
    surround(cls, name, wrapper)
    vars(cls)[name].surrounded = False


class _Around(functools.partial):  # type: ignore[type-arg]
    """``inspect`` looks through a partial, so an ``async def`` function still counts as one."""

    _around: Wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.func, args, kwargs)


def around_function(around: Wrapper, function: Any) -> Any:
    """``around`` gets the function, its args and its kwargs."""
    wrapped: Any = functools.update_wrapper(_Around(function), function)
    wrapped._around = around
    return wrapped


def own_call(cls: Any) -> Any:
    """The ``__call__`` of a task's class that is neither Celery's nor this package's, if it has one."""
    for base in cls.__mro__:
        call = vars(base).get("__call__")
        while hasattr(call, "replaces"):
            call = call.replaces
        if call and not str(call.__module__).startswith(("celery.", "celery_workhorse.")):
            return call
    return None
