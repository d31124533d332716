"""An app's function that publishes task messages, and the reprs of the arguments in a message."""

from typing import Any

from celery.app import amqp as celery_amqp
from celery.utils.saferepr import saferepr
from kombu.serialization import registry

from celery_workhorse.message import ENCRYPTED_TYPE

_USUAL_LENGTH = 1024


def renew_sender(app: Any) -> None:
    """An app caches its sender at its first publish, which may have been before the patch was applied."""
    cached = vars(app.amqp) if "amqp" in vars(app) else {}
    if not hasattr(cached.get("send_task_message"), "__wrapped__"):
        cached.pop("send_task_message", None)


def marked_serializer(name: str) -> str:
    """The name of a serializer that writes what this one does, under the content type of encryption."""
    codec = registry._encoders.get(name)
    if codec is None:
        # Kombu raises its own error for the name.
        return name
    marked = name + ENCRYPTED_TYPE
    if marked not in registry._encoders or registry._encoders[marked].encoder is not codec.encoder:
        registry.register(
            marked, codec.encoder, None, codec.content_type + ENCRYPTED_TYPE, codec.content_encoding
        )
    return marked


def represent(app: Any, args: Any, kwargs: Any) -> tuple[str, str]:
    """``argsrepr`` and ``kwargsrepr``, as Celery writes them."""
    amqp = app.amqp
    return (
        _repr(app, tuple(args), amqp.argsrepr_maxsize) if args else "()",
        _repr(app, kwargs, amqp.kwargsrepr_maxsize) if kwargs else "{}",
    )


def usual_reprs(app: Any, args: Any, kwargs: Any) -> tuple[str, str]:
    """As Celery would write them if the app had changed nothing."""
    return _repr(app, args or (), _USUAL_LENGTH), _repr(app, kwargs or {}, _USUAL_LENGTH)


def may_build_own_reprs(amqp: Any) -> bool:
    """Whether the app has changed how Celery builds a message, or has shortened its reprs."""
    create = getattr(amqp.create_task_message, "__func__", None)
    return (
        getattr(create, "__globals__", None) is not vars(celery_amqp)
        or celery_amqp.saferepr is not saferepr
        or min(amqp.argsrepr_maxsize, amqp.kwargsrepr_maxsize) < _USUAL_LENGTH
    )


def content_type_of(serializer: str) -> str | None:
    codec = registry._encoders.get(serializer)
    return str(codec.content_type) if codec else None


def _repr(app: Any, value: Any, maxlen: int) -> str:
    # The setting came with Celery 5.7.
    return str(saferepr(value, maxlen, app.conf.get("task_repr_maxlevels", 3)))
