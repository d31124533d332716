"""Two servers under Patroni, with synchronous replication. Every listener is on the loopback interface."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import subprocess

import psutil
import psycopg

from celery_workhorse.embedded import Server
from tests.support import accepts, free_port, libpq_url, wait_until

# What docs/production.md asks for, with shorter times.
_CLUSTER_SETTINGS = {
    "synchronous_mode": True,
    "ttl": 12,
    "loop_wait": 1,
    "retry_timeout": 5,
    "postgresql": {"use_pg_rewind": True, "parameters": {"wal_keep_size": "256MB", "fsync": "off"}},
}


def _program(name):
    program = shutil.which(name)
    assert program, "This test needs Patroni and etcd: apt-get install patroni etcd-server python3-etcd"
    return program


class Node(Server):
    """One machine: a Patroni and its server. It is Patroni that starts and stops the server."""

    def __init__(self, name, etcd_port):
        super().__init__(settings={"port": free_port()})
        self.name = name
        self.address = f"127.0.0.1:{self.settings['port']}"
        self._api = f"127.0.0.1:{free_port()}"
        self._etcd_port = etcd_port
        self._patroni = None
        self._frozen = []

    def start(self):
        settings = {
            "scope": "test",
            "name": self.name,
            # Over etcd's API 3, a Patroni 3.0 that wakes up takes its successor's lock, and data is lost.
            "etcd": {"host": f"127.0.0.1:{self._etcd_port}"},
            "restapi": {"listen": self._api, "connect_address": self._api},
            "watchdog": {"mode": "off"},
            "bootstrap": {
                "dcs": _CLUSTER_SETTINGS,
                "initdb": ["data-checksums", "no-sync", {"auth": "trust"}, {"encoding": "UTF8"}],
            },
            "postgresql": {
                "listen": self.address,
                "connect_address": self.address,
                "data_dir": str(self.folder / "data"),
                "bin_dir": str(self._program("postgres").parent),
                "pgpass": str(self.folder / "pgpass"),
                "parameters": {"unix_socket_directories": str(self.folder)},
                "authentication": {role: {"username": "postgres"} for role in ("superuser", "replication")},
                "basebackup": [{"checkpoint": "fast"}, "no-sync"],
            },
        }
        (self.folder / "patroni.yml").write_text(json.dumps(settings))
        account = self._account and {"user": self._account.pw_uid, "group": self._account.pw_gid}
        with (self.folder / "patroni.log").open("ab") as log:
            self._patroni = subprocess.Popen(
                [_program("patroni"), "patroni.yml"],
                cwd=self.folder,
                env={"PATH": os.defpath, "HOME": str(self.folder)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **(account or {}),
            )

    def query(self, statement):
        """No rows while the server is away."""
        try:
            with psycopg.connect(libpq_url(self.url()), autocommit=True, connect_timeout=2) as connection:
                return connection.execute(statement).fetchall()
        except psycopg.OperationalError:
            return []

    def is_primary(self):
        return self.query("SELECT pg_is_in_recovery()") == [(False,)]

    def is_synchronous_standby(self):
        """As Patroni has recorded it. It promotes no other."""
        with contextlib.closing(http.client.HTTPConnection(self._api, timeout=5)) as connection:
            try:
                connection.request("GET", "/sync")
                return connection.getresponse().status == 200
            except OSError:
                return False

    def stall_replication(self):
        """What the server writes from now on does not reach the standby."""
        [(sender,)] = self.query("SELECT pid FROM pg_stat_replication")
        os.kill(sender, signal.SIGSTOP)

    def freeze(self):
        """As a machine that is cut off: its connections stay open, and nothing answers."""
        leaders = [psutil.Process(self._patroni.pid)]
        # Patroni starts the server in a session of its own.
        with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
            leaders.append(psutil.Process(int((self.folder / "data/postmaster.pid").read_text().split()[0])))
        for leader in leaders:
            _signal([leader], signal.SIGSTOP)
            children = leader.children(recursive=True)
            _signal(children, signal.SIGSTOP)
            self._frozen += [leader, *children]

    def thaw(self):
        _signal(self._frozen, signal.SIGCONT)
        self._frozen = []

    def stop(self):
        """As a machine that loses its power."""
        if self._patroni and self._patroni.returncode is None:
            self.freeze()
            _signal(self._frozen, signal.SIGKILL)
            self._patroni.wait()
            self._frozen = []

    def close(self):
        # pytest shows this when the test has failed.
        print(f"--- {self.name}\n{(self.folder / 'patroni.log').read_text()[-3000:]}")
        super().close()


def _signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextlib.contextmanager
def _etcd(folder):
    port = free_port()
    clients, peers = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{free_port()}"
    command = [
        *(_program("etcd"), f"--data-dir={folder / 'etcd'}", f"--initial-cluster=default={peers}"),
        "--enable-v2",
        *(f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"),
        *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
    ]
    with subprocess.Popen(command, env={}, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: accepts(port), what="etcd")
            yield port
        finally:
            process.kill()


@contextlib.contextmanager
def cluster(folder):
    """Yields the primary and its standby."""
    with _etcd(folder) as port, Node("db1", port) as primary:
        wait_until(primary.is_primary, 60, what="the primary")
        with Node("db2", port) as standby:
            wait_until(standby.is_synchronous_standby, 90, what="a synchronous standby")
            yield primary, standby
