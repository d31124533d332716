"""Decides whether an app uses this package. The patches to Celery leave every other app alone.

An app opts in with a ``ContractTask``, a ``workhorse://`` broker or result backend, or a ``workhorse_*``
setting. The answer is kept on the app, because it is needed for every message.
"""

from typing import Any

from celery_workhorse.db.url import SCHEME, is_workhorse_url

# The transport's alias and driver type, and the result backend's alias.
DRIVER = SCHEME.removesuffix("://")

_ANSWER = "_workhorse_opted_in"
_PACKAGE = "celery_workhorse."


def opt_in(app: Any) -> None:
    setattr(app, _ANSWER, True)


def has_opted_in(app: Any) -> bool:
    """The first call loads the app's settings and finalizes it, as its first ``delay()`` would."""
    answer: bool | None = getattr(app, _ANSWER, None)
    return bool(vars(app).setdefault(_ANSWER, opts_in_now(app))) if answer is None else answer


def opts_in_now(app: Any) -> bool:
    """The answer without keeping it, for output that may be printed before the app's settings are final."""
    # Finalizing binds the tasks that were waiting, and a ContractTask among them calls opt_in.
    if app.autofinalize:
        app.finalize(auto=True)
    return is_known_to_have_opted_in(app) or settings_opt_in(app)


def is_known_to_have_opted_in(app: Any) -> bool:
    """For code that may run while the app is still being set up, and so must not finalize it."""
    return bool(vars(app).get(_ANSWER))


def reconsider(app: Any) -> None:
    """Read the app's settings again at its next use. An app that has opted in stays opted in."""
    if not is_known_to_have_opted_in(app):
        vars(app).pop(_ANSWER, None)


def settings_opt_in(app: Any) -> bool:
    conf = app.conf
    chosen = (
        conf.broker_read_url,
        conf.broker_write_url,
        conf.broker_transport,
        app.backend_cls or conf.result_backend,
    )
    if any(map(names_this_package, chosen)):
        return True
    namespace = f"{app.namespace or ''}_".lower()
    names = (str(key).lower().removeprefix(namespace) for key in conf)
    return any(name.startswith("workhorse_") and conf.get(name) is not None for name in names)


def names_this_package(setting: object) -> bool:
    """Celery takes a broker or a backend as a URL, a list of URLs, an alias, an import path or a class."""
    if isinstance(setting, list | tuple):
        return any(map(names_this_package, setting))
    if isinstance(setting, type):
        return any(base.__module__.startswith(_PACKAGE) for base in setting.__mro__)
    return isinstance(setting, str) and (
        is_workhorse_url(setting) or setting == DRIVER or setting.startswith(_PACKAGE)
    )
