"""Checks each request's host name, password and CSRF token."""

import hmac
import re
import secrets
from collections.abc import Iterable
from typing import NoReturn
from urllib.parse import urlsplit

import flask

from celery_workhorse.dashboard.guess_limit import GuessLimit
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.operations.text import printable

_LOOPBACK = {"localhost", "127.0.0.1", "::1"}

_TOKEN_COOKIE = "workhorse_csrf"
_TOKEN = re.compile("[0-9a-f]{32}")

_HEADERS = {
    # The pages run no inline script, and load nothing from another origin.
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'; script-src 'self'; connect-src 'self'"
    ),
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class AccessControl:
    def __init__(self, password: str | None, allowed_hosts: Iterable[str], *, read_only: bool) -> None:
        if password is not None and not (isinstance(password, str) and password.strip()):
            raise ConfigurationError(
                "The dashboard's password must be text that is not empty, or None for no password."
            )
        names = [allowed_hosts] if isinstance(allowed_hosts, str) else allowed_hosts
        self._hosts = _LOOPBACK | {_hostname(name) or name.lower() for name in names}
        self._password = password
        self._read_only = read_only
        self._guess_limit = GuessLimit()

    def authorize(self) -> str:
        """Abort the request unless it is allowed. Returns the user's name for the audit log."""
        request = flask.request
        # Against DNS rebinding: another site can point its name at this address, but Host then has that name.
        if _hostname(request.headers.get("Host", "")) not in self._hosts:
            _refuse(400, "The dashboard does not answer to this host name. Allow it with --allow-host.")
        token = request.cookies.get(_TOKEN_COOKIE, "")
        token = token if _TOKEN.fullmatch(token) else ""
        user = self._authenticate(token)
        flask.g.csrf_token = token or secrets.token_hex(16)
        if request.method not in ("GET", "HEAD"):
            if self._read_only:
                _refuse(403, "The dashboard is read-only.")
            if not (_is_same_origin() and _equal(request.form.get("csrf_token", ""), flask.g.csrf_token)):
                _refuse(
                    403, "This request did not come from the dashboard's own page. Reload it and try again."
                )
        return printable(
            f"{(request.remote_user or user or 'anonymous')[:100]}@{request.remote_addr} (dashboard)"
        )

    def _authenticate(self, browser: str) -> str | None:
        if self._password is None:
            return None
        given = flask.request.authorization
        if given is None or not self._is_right(given.password or "", self._password, browser):
            challenge = {"WWW-Authenticate": 'Basic realm="Workhorse", charset="UTF-8"'}
            _refuse(401, "Sign in with your name and the dashboard's password.", challenge)
        return given.username

    def _is_right(self, given: str, password: str, browser: str) -> bool:
        is_right, address = _equal(given, password), flask.request.remote_addr or ""
        if seconds := self._guess_limit.record(address, browser, given, is_right=is_right):
            reason = f"Too many wrong passwords came from this address. Try again in {seconds} seconds."
            _refuse(429, reason, {"Retry-After": str(seconds)})
        return is_right

    def add_security_headers(self, response: flask.Response) -> flask.Response:
        request = flask.request
        response.headers.update(_HEADERS)
        if request.endpoint != "static":
            response.headers["Cache-Control"] = "no-store"
        token = flask.g.get("csrf_token")
        if response.mimetype == "text/html" and token and token != request.cookies.get(_TOKEN_COOKIE):
            path = request.script_root or "/"
            response.set_cookie(
                _TOKEN_COOKIE, token, path=path, secure=request.is_secure, httponly=True, samesite="Lax"
            )
        return response


def _is_same_origin() -> bool:
    """The token alone is not enough: a page on another port of this host can set the cookie."""
    headers = flask.request.headers
    if "Sec-Fetch-Site" in headers:
        return headers["Sec-Fetch-Site"] == "same-origin"
    return "Origin" not in headers or headers["Origin"].partition("://")[2].lower() == headers["Host"].lower()


def _hostname(host: str) -> str | None:
    if host.count(":") > 1 and not host.startswith("["):
        return host.lower()
    try:
        return None if "@" in host else urlsplit(f"//{host}").hostname
    except ValueError:
        return None


def _equal(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode(errors="replace"))


def _refuse(status: int, reason: str, headers: dict[str, str] | None = None) -> NoReturn:
    flask.abort(flask.Response(reason + "\n", status, headers, mimetype="text/plain"))
