"""Replacing a method of one object for a moment, where Celery offers no argument for it."""

import contextlib
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any


@contextlib.contextmanager
def overriding(owner: Any, method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    own = vars(owner).get(method)
    setattr(owner, method, replacement)
    try:
        yield
    finally:
        delattr(owner, method)
        if own is not None:
            setattr(owner, method, own)


def using_clock(owner: Any, clock: Callable[[], datetime]) -> contextlib.AbstractContextManager[None]:
    """Have an app's or a schedule's ``now()`` read another clock, in the time zone that it has."""
    zone = owner.now().tzinfo
    return overriding(owner, "now", lambda: clock().astimezone(zone))
