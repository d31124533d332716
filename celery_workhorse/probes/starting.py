"""Starts the probe's server with the worker or the beat whose command line asks for it."""

import functools
from typing import Any

import click
from celery import signals

from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.probes.beat import BeatHealth
from celery_workhorse.probes.server import Address, ProbeServer
from celery_workhorse.probes.worker import WorkerHealth


def arrange(command: str | None, text: str) -> None:
    """The server starts later, when the app's settings are final and a daemon has closed its files."""
    try:
        address = Address.parse(text)
        # Tried now, while an error still reaches the terminal.
        address.listen().close()
    except ConfigurationError as error:
        raise click.BadParameter(str(error)) from None
    signal, health = (
        (signals.beat_init, BeatHealth) if command == "beat" else (signals.worker_init, WorkerHealth)
    )
    signal.connect(functools.partial(_start, address, health), weak=False, dispatch_uid=__name__)


def _start(address: Address, health: type[BeatHealth | WorkerHealth], sender: Any, **_: Any) -> None:
    try:
        with sender.app.connection_for_read() as connection:
            transport = connection.transport
            if transport.driver_type != "workhorse":
                raise ConfigurationError(
                    f"--probe needs a workhorse:// broker, but the broker is {transport.driver_type}. "
                    "Change broker_url, or leave the option out."
                )
            ProbeServer(address, health(sender, transport.database))
    except ConfigurationError as error:
        # Celery would only log any other exception, and run on without the probe.
        raise SystemExit(f"ConfigurationError: {error}") from None
