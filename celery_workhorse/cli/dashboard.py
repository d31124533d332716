"""``celery workhorse dashboard``."""

import ipaddress
import os
import signal
import socket

import click

from celery_workhorse.cli import output
from celery_workhorse.cli.context import admin_of, app_of
from celery_workhorse.db.errors import ConnectionLost, SchemaError, StatementError

# The password is not a command-line option, because any user of the machine can read a command line.
_PASSWORD = "WORKHORSE_DASHBOARD_PASSWORD"


@click.command(epilog=f"The password comes from the environment variable {_PASSWORD}.")
@click.option("--port", type=click.IntRange(0, 65535), default=5656, show_default=True, metavar="N")
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    metavar="ADDRESS",
    help="The address to listen on. Any but a loopback address needs a password.",
)
@click.option(
    "--allow-host",
    "allowed_hosts",
    multiple=True,
    metavar="NAME",
    help="A host name that browsers use for the dashboard. Needs a password. May be repeated.",
)
@click.option(
    "--trusted-proxy",
    metavar="ADDRESS",
    help="The proxy whose X-Forwarded-For and X-Forwarded-Proto headers are believed.",
)
@click.option("--read-only", is_flag=True, help="Hide the action buttons, and refuse their requests.")
@click.pass_context
def dashboard(
    ctx: click.Context,
    port: int,
    host: str,
    allowed_hosts: tuple[str, ...],
    trusted_proxy: str | None,
    read_only: bool,
) -> None:
    """Serve the dashboard and /metrics."""
    try:
        from waitress.server import create_server

        from celery_workhorse.dashboard import create_app
    except ModuleNotFoundError as error:
        raise click.ClickException(
            f"The dashboard needs {error.name}. Install the extra: celery-workhorse[dashboard]."
        ) from None
    password = os.environ.get(_PASSWORD)
    # Most likely a secret that failed to load.
    if password is not None and not password.strip():
        raise click.UsageError(f"{_PASSWORD} is set, but empty. Give it a password, or unset it.")
    if password is None and (allowed_hosts or trusted_proxy or not _is_loopback(host)):
        way = f"through {trusted_proxy!r}" if trusted_proxy else f"at {(*allowed_hosts, host)[0]!r}"
        raise click.UsageError(
            f"Others could reach the dashboard {way}, so it needs a password. Set {_PASSWORD}."
        )
    try:
        admin_of(ctx).database.check()
    except (ConnectionLost, SchemaError, StatementError) as error:
        message = output.as_click_error(error).message
        click.echo(f"Warning: {message}\nThe dashboard's pages say so until that is mended.", err=True)
    application = create_app(
        app_of(ctx), password=password, read_only=read_only, allowed_hosts=[host, *allowed_hosts]
    )
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise click.ClickException(f"Cannot listen on {host!r}, port {port}: {error.strerror}.") from None
    headers = {"x-forwarded-for", "x-forwarded-proto"} if trusted_proxy else set()
    server = create_server(
        application, sockets=[listener], trusted_proxy=trusted_proxy, trusted_proxy_headers=headers
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    output.print_line(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/")
    if password is None:
        output.print_line("It has no password, so every user of this machine can reach it.", stderr=True)
    output.print_line("The dashboard is running. Press Ctrl-C to stop it.", stderr=True)
    server.run()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
