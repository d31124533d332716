"""Builds a URL from an entry of ``DATABASES``. Settings import this, so it must not import models."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlencode

from psycopg import pq

from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.db.url import SCHEME

_OTHER_ENGINES = ("dummy", "mysql", "oracle", "spatialite", "sqlite3")


def database_url(database: Mapping[str, Any]) -> str:
    """The ``workhorse://`` URL of a database, as in ``database_url(DATABASES["default"])``."""
    engine = database.get("ENGINE") if isinstance(database, Mapping) else None
    if not isinstance(engine, str):
        raise ConfigurationError('database_url takes one entry of DATABASES, such as DATABASES["default"].')
    # A wrapper around Django's PostgreSQL backend can have any name.
    if engine.rpartition(".")[2] in _OTHER_ENGINES:
        raise ConfigurationError(f"The broker needs PostgreSQL, but this database's ENGINE is {engine}.")
    options = database.get("OPTIONS") or {}
    # The rest of OPTIONS is for Django itself: pool, isolation_level, server_side_binding and so on.
    known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
    parameters = {name: value for name, value in options.items() if name in known and value is not None}
    for name in ("NAME", "USER", "PASSWORD", "HOST", "PORT"):
        if database.get(name):
            parameters["dbname" if name == "NAME" else name.lower()] = database[name]
    if not (parameters.get("dbname") or parameters.get("service")):
        raise ConfigurationError("This database has neither a NAME nor a service in its OPTIONS.")
    if role := options.get("assume_role"):
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        parameters["options"] = f"{parameters.get('options', '')} -c role={escaped}".strip()

    user, password, name = (
        quote(str(parameters.pop(key, "")), safe="") for key in ("user", "password", "dbname")
    )
    account = f"{user}:{password}@" if password else f"{user}@" if user else ""
    # The host goes in the query, which takes a socket's folder, an IPv6 address or a list unchanged.
    query = urlencode(parameters, safe="/,", quote_via=quote)
    return f"{SCHEME}{account}/{name}{'?' if query else ''}{query}"
