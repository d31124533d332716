"""Opening a connection to the server that takes writes, and telling a refused login from an outage."""

import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_attempts

from celery_workhorse.db.errors import ConnectionLost, ConnectionRefused

PasswordSource = Callable[[], str]

_DEFAULTS = {
    "fallback_application_name": "celery-workhorse",
    # Finds a dead peer on a connection that only listens, where no deadline is running.
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "keepalives_count": "3",
}

# libpq gives no SQLSTATE for a failed connect. In another language, these count as an outage.
_REFUSAL = re.compile(
    r"(?:database|role) .* does not exist|no such (?:database|user)|permission denied"
    r"|no pg_hba.conf entry|.*authentication failed"
)

# The addresses at which this process's last try has failed. One that is silent costs a timeout for each try.
_failed: set[tuple[Any, ...]] = set()


def attempts(
    parameters: Mapping[str, str], deadline: float, password: PasswordSource | None
) -> list[dict[str, Any]]:
    """The settings for each address that the parameters name. A former primary comes last.

    The caller asks each server whether it takes writes. libpq would go by the greeting, and a pooler repeats
    the one that it got before a standby was promoted.
    """
    settings: dict[str, Any] = {**_DEFAULTS, **parameters, "client_encoding": "utf8"}
    if "PGCONNECT_TIMEOUT" not in os.environ:
        settings.setdefault("connect_timeout", math.ceil(min(deadline, 5)))
    if ("service" in settings or "PGSERVICE" in os.environ) and "PGTARGETSESSIONATTRS" not in os.environ:
        # Only libpq knows which hosts the service has.
        settings.setdefault("target_session_attrs", "read-write")
    if password is not None:
        settings["password"] = _password_from(password)
    try:
        listed = [dict(attempt) for attempt in conninfo_attempts(settings)]
    except psycopg.OperationalError as error:
        raise failure([str(error)]) from None
    return sorted(listed, key=lambda one: _address(one) in _failed) if wants_writes(parameters) else listed


def note_attempt(settings: Mapping[str, Any], *, has_failed: bool) -> None:
    (_failed.add if has_failed else _failed.discard)(_address(settings))


def _address(settings: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(map(settings.get, ("host", "hostaddr", "port", "dbname")))


def wants_writes(parameters: Mapping[str, str]) -> bool:
    """Unless the user has told libpq which kind of server to take."""
    return parameters.get("target_session_attrs", os.environ.get("PGTARGETSESSIONATTRS")) in (
        None,
        "read-write",
    )


def _password_from(source: PasswordSource) -> str:
    try:
        password = source()
    except Exception as error:
        # Its own words may quote a secret. What it asks for a token may be back soon, so this is an outage.
        raise ConnectionLost(
            f"The function in the option get_password raised {type(error).__name__}."
        ) from None
    if not isinstance(password, str):
        raise ConnectionRefused(
            f"The function in the option get_password returned a {type(password).__name__}."
        )
    return password


def failure(errors: list[str]) -> ConnectionLost:
    """A refusal only if every answer was one.

    With sslmode=prefer, libpq tries a full server again without TLS, and may be told that it has no entry.
    """
    answers = re.findall(r"FATAL: +(.*)", "\n".join(errors))
    kind = ConnectionRefused if answers and all(map(_REFUSAL.match, answers)) else ConnectionLost
    return kind(f"Cannot connect to PostgreSQL: {'; '.join(errors)}")
