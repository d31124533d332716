"""The places where Celery shows a task's arguments, and has no option to hide them."""

from typing import Any

from celery import _state
from celery.worker.request import Request


def set_reprs(request: Request, argsrepr: str, kwargsrepr: str) -> None:
    """Set the text that the log lines and events of a received task show for its arguments."""
    request._argsrepr, request._kwargsrepr = argsrepr, kwargsrepr
    request.request_dict.update(argsrepr=argsrepr, kwargsrepr=kwargsrepr)


def app_of_settings(settings: Any) -> Any:
    """A ``Settings`` has no reference to its app. A copy of one counts as the current app's."""
    return next((app for app in list(_state._apps) if app._conf is settings), _state.get_current_app())
