"""Connects to the old broker, and words its errors so that they show no password."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import kombu

from celery_workhorse.db.errors import ConfigurationError, ConnectionLost
from celery_workhorse.operations.errors import BadRequest
from celery_workhorse.operations.importing.rabbitmq_source import RabbitMQSource
from celery_workhorse.operations.importing.redis_source import RedisSource
from celery_workhorse.operations.importing.source import Source

_REDIS_SCHEMES = ("redis", "rediss", "redis+socket", "sentinel")
_RABBITMQ_SCHEMES = ("amqp", "amqps", "pyamqp")

_CONNECT_SECONDS = 10
_REPLY_SECONDS = 30

# A password whose / ? or # was not escaped. Kombu would take its parts for a host and a path, and show them.
_UNESCAPED = re.compile(r"://[^/?#;]*[/?#][^;]*@")


@contextlib.contextmanager
def connect(
    app: Any, url: str, queues: Sequence[str], options: Mapping[str, Any], *, workers_stopped: bool
) -> Iterator[tuple[str, Source]]:
    """Yields the broker's address, fit to show, and its messages."""
    scheme = url.partition("://")[0]
    if scheme not in (*_REDIS_SCHEMES, *_RABBITMQ_SCHEMES) or any("://" in queue for queue in queues):
        raise BadRequest(
            "Give the old broker's URL, such as redis://host:6379/0 or amqp://user:password@host/vhost, "
            "and after it only the names of queues."
        )
    is_redis = scheme in _REDIS_SCHEMES
    # The app may have kept the old broker's options, which this broker ignores.
    options = {**(app.conf.broker_transport_options or {}), **options}
    if is_redis:
        options = {"socket_connect_timeout": _CONNECT_SECONDS, "socket_timeout": _REPLY_SECONDS, **options}
    else:
        options = {"read_timeout": _REPLY_SECONDS, "write_timeout": _REPLY_SECONDS, **options}
    # Kombu's client adds the prefix only to the commands that Kombu uses.
    prefix = str(options.pop("global_keyprefix", ""))
    connection = _connection(url, options, app.conf.broker_use_ssl)
    address = _address(scheme, connection)
    try:
        _open(connection)
        if is_redis:
            yield address, RedisSource(app, connection.default_channel, prefix, queues, workers_stopped)
        else:
            yield address, RabbitMQSource(app, connection, queues)
    except (kombu.exceptions.KombuError, *connection.connection_errors, *connection.channel_errors) as error:
        raise ConnectionLost(
            f"The old broker at {address} failed ({_cause(connection, error)}). "
            "Nothing is lost. Run the command again when that is mended."
        ) from None
    finally:
        with contextlib.suppress(*connection.connection_errors, *connection.channel_errors):
            connection.release()


def _connection(url: str, options: Mapping[str, Any], ssl: Any) -> Any:
    try:
        if not _UNESCAPED.search(url):
            connection = kombu.Connection(
                url, ssl=ssl, connect_timeout=_CONNECT_SECONDS, transport_options=options
            )
            if connection.transport.driver_type != "redis" or re.fullmatch(r"/?\d*", _path(connection)):
                return connection
    except (ImportError, AttributeError):
        # Kombu's Redis transport fails in either way without its client.
        raise ConfigurationError("Reading Redis needs its client: pip install 'celery[redis]'") from None
    except (KeyError, TypeError, ValueError):
        # The parser's own words can quote the password.
        pass
    raise BadRequest(
        "The old broker's URL is not valid: check its port, its options and Redis's database number. "
        "Percent-encode any of @ : / ? # ; % in a user name or password."
    )


def _open(connection: Any) -> None:
    try:
        # Left to itself, Kombu keeps trying until its timeout, also with a wrong password.
        connection.ensure_connection(max_retries=len(connection.alt), interval_start=0, interval_step=0)
    except (TypeError, ValueError) as error:
        raise BadRequest(
            f"The old broker's transport options do not work ({_cause(connection, error)})."
        ) from None


def _cause(connection: Any, error: Exception) -> str:
    text = f"{type(error).__name__}: {error}".rstrip(".")
    return text.replace(connection.password, "**") if connection.password else text


def _address(scheme: str, connection: Any) -> str:
    host = connection.hostname.rpartition("@")[2].rpartition("://")[2].partition("?")[0]
    port = f":{connection.port}" if connection.port else ""
    return f"{scheme}://{host}{port}/{_path(connection)}"


def _path(connection: Any) -> str:
    """Redis's database number, or RabbitMQ's virtual host."""
    return str(connection.virtual_host or "")
