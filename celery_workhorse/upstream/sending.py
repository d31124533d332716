"""The one function that every task message passes, whether or not the process has the task.

``before_task_publish`` sees as much, but Celery swallows what its receivers raise.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from celery.app.amqp import AMQP
from celery.utils.saferepr import saferepr

from celery_workhorse.contracts.view import SCALARS
from celery_workhorse.upstream.wrapping import wrap


def intercept(sender: Callable[..., Any]) -> None:
    """``sender`` gets the app, Celery's own sender, and that one's arguments."""

    def create(original: Any, amqp: Any) -> Any:
        return functools.partial(sender, amqp.app, original(amqp))

    wrap(AMQP, "_create_task_sender", create)


def renew_sender(app: Any) -> None:
    """An app keeps the sender of its first message, which may be older than the hook."""
    cached = vars(app.amqp) if "amqp" in vars(app) else {}
    if not isinstance(cached.get("send_task_message"), functools.partial):
        cached.pop("send_task_message", None)


def represent(app: Any, args: Any, kwargs: Any) -> tuple[str, str]:
    """``argsrepr`` and ``kwargsrepr``, as Celery writes them."""
    return (
        _repr(tuple(args), args, app.amqp.argsrepr_maxsize) if args else "()",
        _repr(kwargs, (*kwargs, *kwargs.values()), app.amqp.kwargsrepr_maxsize) if kwargs else "{}",
    )


def _repr(value: Any, parts: Sequence[Any], limit: int | None) -> str:
    """``saferepr`` is slow. For a few short and simple values, ``repr`` gives the same text."""
    if limit and len(parts) < limit and type(value) in (tuple, dict):
        for part in parts:
            if type(part) not in SCALARS or (type(part) is str and len(part) >= limit):
                break
        else:
            text = repr(value)
            # The two escape and cut in different ways.
            if len(text) < limit and "\\" not in text and '"' not in text:
                return text
    return str(saferepr(value, limit))
