"""AnyIO runs each call for a thread in a copy of the context, and throws the copy away afterwards."""

import sys
from collections.abc import Callable


def watch_current_call() -> Callable[[], bool]:
    """The function tells any thread whether this call has returned. Outside such a call it never has."""
    state = getattr(sys.modules.get("anyio._core._eventloop"), "threadlocals", None)
    # This thread's values. AnyIO removes the scope before it lets the event loop go on.
    values = getattr(state, "__dict__", {})
    scope = values.get("current_cancel_scope")
    return lambda: scope is not None and values.get("current_cancel_scope") is not scope
