"""The servers under test, each with its default settings, on a TCP port of the loopback interface."""

import contextlib
import os
import shutil
from pathlib import Path

import psutil

from celery_workhorse.embedded import Server
from tests.support import accepts, free_port, wait_until
from tests.support.site import Process

# Debian's wrapper on the PATH would use the system's folders and user.
_RABBITMQ = shutil.which("rabbitmq-server", path="/usr/lib/rabbitmq/bin") or "rabbitmq-server"

WAL_BYTES = "SELECT (pg_current_wal_insert_lsn() - '0/0')::float8"


class Postgres(Server):
    def __init__(self, **settings):
        super().__init__(settings={"listen_addresses": "127.0.0.1", "port": free_port(), **settings})

    def url(self, database="postgres"):
        return f"workhorse://postgres@127.0.0.1:{self.settings['port']}/{database}"

    @property
    def postmaster(self):
        return psutil.Process(int((self.folder / "postmaster.pid").read_text().split()[0]))

    def cpu_seconds(self):
        """With those of its processes that have ended."""
        main = self.postmaster
        total = sum(main.cpu_times()[:4])
        for child in main.children():
            # In nanoseconds: the clock ticks of a thousand quiet sessions would mostly round to nothing.
            with contextlib.suppress(OSError):
                total += int(Path(f"/proc/{child.pid}/schedstat").read_text().split()[0]) / 1e9
        return total


@contextlib.contextmanager
def _serving(command, port, folder, **environment):
    process = Process(command, {**os.environ, **environment}, folder / f"server-{port}.log")
    try:
        wait_until(lambda: accepts(port) or not process.alive, 120, what=command[0])
        if not process.alive:
            raise SystemExit(f"{command[0]} did not start:\n{process.log}")
        yield
    finally:
        process.kill()


@contextlib.contextmanager
def redis(folder, *options):
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", folder]
    with _serving([*command, *options], port, folder):
        yield f"redis://127.0.0.1:{port}/0"


@contextlib.contextmanager
def rabbitmq(folder):
    port, names = free_port(), free_port()
    environment = {
        "HOME": str(folder),
        "ERL_EPMD_ADDRESS": "127.0.0.1",
        "ERL_EPMD_PORT": str(names),
        "RABBITMQ_NODENAME": "bench@localhost",
        "RABBITMQ_NODE_IP_ADDRESS": "127.0.0.1",
        "RABBITMQ_NODE_PORT": str(port),
        "RABBITMQ_DIST_PORT": str(free_port()),
        "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1}",
        "RABBITMQ_MNESIA_BASE": str(folder / "rabbitmq"),
        "RABBITMQ_LOG_BASE": str(folder / "rabbitmq"),
        "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
    }
    # Left to itself, Erlang starts its name server as a daemon that outlives the run.
    with (
        _serving(["epmd"], names, folder, **environment),
        _serving([_RABBITMQ], port, folder, **environment),
    ):
        yield f"amqp://guest:guest@127.0.0.1:{port}//"


def pgmq(postgres):
    """Kombu's PGMQ transport, on the SQL that ships in the ``pgmq`` package."""
    from pgmq.install import install_pgmq_from_sql

    url = postgres.create_database("pgmq")
    install_pgmq_from_sql(dsn=url.replace("workhorse://", "postgresql://"))
    return url.replace("workhorse://", "pgmq://")
