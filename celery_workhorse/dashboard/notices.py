"""Shows the outcome of an action on the next page. Flask's ``flash`` would need a shared secret key."""

import flask
from werkzeug import Response

from celery_workhorse.operations.text import printable

_COOKIE = "workhorse_notice"

# A cookie holds 4,096 bytes, and a character may take sixteen once it is escaped.
_MAX_CHARACTERS = 240


def redirect(location: str, notice: str) -> Response:
    response = flask.redirect(location, 303)
    response.set_cookie(
        _COOKIE,
        printable(notice)[:_MAX_CHARACTERS],
        max_age=60,
        path=_path(),
        httponly=True,
        samesite="Strict",
    )
    return response


def current() -> str | None:
    return flask.request.cookies.get(_COOKIE)


def expire(response: flask.Response) -> flask.Response:
    if current() and response.mimetype == "text/html" and response.status_code != 303:
        response.delete_cookie(_COOKIE, path=_path())
    return response


def _path() -> str:
    return flask.request.script_root or "/"
