"""What stands between a worker and PostgreSQL, and what can be done to either."""

import contextlib
import os
import pwd
import select
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from celery_workhorse.embedded import Server
from tests.support import accepts, free_port, socket_of, wait_until


def drop_connections(site):
    """Ends every other session of the site's database, and returns their number."""
    return len(
        site.query(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE datname = current_database() AND backend_type = 'client backend' "
            "AND pid <> pg_backend_pid()"
        )
    )


@contextlib.contextmanager
def stalled_standby(site):
    """Every commit that waits for the disk also waits for a standby, which answers at the block's end."""
    require_standby(site, "stalled")
    try:
        yield
    finally:
        require_standby(site, "")


def require_standby(site, name):
    site.query(f"ALTER SYSTEM SET synchronous_standby_names = '{name}'")
    site.query("SELECT pg_reload_conf()")
    wait_until(lambda: site.query("SHOW synchronous_standby_names") == [(name,)])
    # It is the checkpointer that makes the setting take effect.
    site.query("CHECKPOINT")


def commits_waiting_for_standby(site):
    return len(site.query("SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep'"))


class Proxy:
    """Forwards a loopback port to a server. It can fall silent with its sockets open, as a network does."""

    def __init__(self, server, bytes_per_second=None):
        self._bytes_per_second = bytes_per_second
        self._target = socket_of(server)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=128)
        self.port = self._listener.getsockname()[1]
        self._peers = {}
        self._silenced = []
        self._silent = self._closing = False
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._forward)
        self._thread.start()

    def url(self, database):
        return f"workhorse://postgres@127.0.0.1:{self.port}/{database}?sslmode=disable"

    def fall_silent(self):
        """No connection that exists now, or is made before ``resume``, ever carries another byte."""
        with self._lock:
            self._silent = True
            self._silenced += self._peers
            self._peers = {}

    def resume(self):
        self._silent = False

    def close(self):
        self._closing = True
        self._thread.join()
        for end in (self._listener, *self._peers, *self._silenced):
            end.close()

    def _forward(self):
        while not self._closing:
            readable, _, _ = select.select([self._listener, *self._peers.copy()], [], [], 0.05)
            with self._lock:
                for end in readable:
                    if end is self._listener:
                        self._accept()
                    elif end in self._peers:
                        self._relay(end)

    def _accept(self):
        client, _ = self._listener.accept()
        if self._silent:
            self._silenced.append(client)
            return
        server = socket.socket(socket.AF_UNIX)
        server.connect(self._target)
        self._peers.update({client: server, server: client})

    def _relay(self, end):
        with contextlib.suppress(OSError):
            if data := end.recv(65536):
                self._peers[end].sendall(data)
                if self._bytes_per_second:
                    time.sleep(len(data) / self._bytes_per_second)
                return
        for side in (end, self._peers.pop(end)):
            self._peers.pop(side, None)
            side.close()


@contextlib.contextmanager
def pgbouncer(server, database, pool_size, clients=100):
    """Yields the URL of the database behind PgBouncer in transaction mode."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "This test needs PgBouncer: apt-get install pgbouncer"
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        settings = Path(folder, "pgbouncer.ini")
        settings.write_text(
            f"[databases]\n{database} = host={server.folder} port={server.settings['port']} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = transaction\ndefault_pool_size = {pool_size}\n"
            f"max_client_conn = {clients}\n"
        )
        # Like PostgreSQL, it refuses to run as root.
        user = pwd.getpwnam("nobody").pw_uid if os.geteuid() == 0 else None
        if user:
            for path in (folder, settings):
                os.chown(path, user, -1)
        with subprocess.Popen([program, "-q", settings], user=user, cwd=folder) as process:
            try:
                wait_until(lambda: accepts(port), what="PgBouncer")
                yield f"workhorse://postgres@127.0.0.1:{port}/{database}"
            finally:
                process.kill()


class SteppingServer(Server):
    """A server whose clock a test can step. Only its own processes load libfaketime."""

    def __init__(self, **settings):
        super().__init__(settings=settings)
        self._library = next(Path("/usr/lib").glob("*/faketime/libfaketime.so.1"), None)
        assert self._library, "This test needs libfaketime: apt-get install faketime"
        self._offset_file = self._temporary_folder() / "offset"
        self._offset = 0
        self._write_offset()

    def _write_offset(self):
        new = self._offset_file.with_suffix(".new")
        new.write_text(f"{self._offset:+d}\n")
        new.replace(self._offset_file)

    def step_clock(self, seconds):
        """Each of the server's processes notices within a second."""
        self._offset += seconds
        self._write_offset()

    def _execute(self, command, cwd="/"):
        faking = [
            f"LD_PRELOAD={self._library}",
            f"FAKETIME_TIMESTAMP_FILE={self._offset_file}",
            *("FAKETIME_CACHE_DURATION=1", "FAKETIME_DONT_FAKE_MONOTONIC=1", "FAKETIME_DISABLE_SHM=1"),
        ]
        return super()._execute(["env", *faking, *command] if "start" in command else command, cwd)


def require_passwords(server, *lines):
    """Every role but postgres must then give its password. ``lines`` go before that rule."""
    rules = ["local all postgres trust", *lines, "local all all scram-sha-256"]
    (server.folder / "pg_hba.conf").write_text("\n".join([*rules, ""]))
    server.run("pg_ctl", "reload", "-D", server.folder)
