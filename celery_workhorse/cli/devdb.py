"""``celery workhorse devdb``."""

import signal
from pathlib import Path

import click

from celery_workhorse.embedded import Server

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


@click.command()
@click.option(
    "--dir",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep the data, and the URL, in this folder. Without it the data is removed at the end.",
)
def devdb(folder: Path | None) -> None:
    """Run a private PostgreSQL server and print its URL. Ctrl-C stops it."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    with Server(folder) as server:
        try:
            click.echo(server.url())
            click.echo("PostgreSQL is running. Press Ctrl-C to stop it.", err=True)
            while True:
                signal.pause()
        except KeyboardInterrupt:
            # A second signal must not cut the clean-up short.
            for number in _STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
