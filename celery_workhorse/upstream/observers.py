"""The places where Celery shows a task's arguments, and has no option to hide them."""

from collections.abc import Mapping
from typing import Any

from celery import _state
from celery.worker.request import Request


def set_reprs(request: Request, headers: Mapping[str, Any]) -> None:
    """Set the text that the log lines and events of a received task show for its arguments."""
    request._argsrepr, request._kwargsrepr = headers["argsrepr"], headers["kwargsrepr"]
    request.request_dict.update(headers)


def app_of_settings(settings: Any) -> Any:
    """A ``Settings`` has no reference to its app. A copy of one counts as the current app's."""
    return next((app for app in list(_state._apps) if app._conf is settings), _state.get_current_app())
