"""Running a server on a private unix socket."""

import contextlib
import os
import pwd
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import psycopg
from psycopg import sql

from celery_workhorse.db.url import SCHEME
from celery_workhorse.embedded import binaries
from celery_workhorse.embedded.binaries import EmbeddedError

_USER = "postgres"

# macOS allows 104 bytes for a socket's path, and the file's own name takes up to 16.
_MAX_SOCKET_FOLDER_BYTES = 87


class Server:
    """With no ``folder`` the data is temporary, and ``close`` removes it."""

    def __init__(self, folder: Path | None = None, settings: Mapping[str, object] | None = None) -> None:
        self._cleanup = contextlib.ExitStack()
        # PostgreSQL refuses to run as root.
        self._account = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
        self._programs = binaries.find()
        self._running = False
        self.folder = folder.resolve() if folder else self._temporary_folder()
        self.settings = {"listen_addresses": "", "port": 5432, **(settings or {})}

    def __enter__(self) -> "Server":
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def url(self, database: str = "postgres") -> str:
        query = urlencode({"host": self.folder, "port": self.settings["port"]}, safe="/", quote_via=quote)
        return f"{SCHEME}{_USER}@/{quote(database, safe='')}?{query}"

    def create_database(self, name: str) -> str:
        """Returns the new database's URL."""
        self._execute_sql(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(name)))
        return self.url(name)

    def drop_database(self, name: str) -> None:
        self._execute_sql(sql.SQL("DROP DATABASE {} WITH (FORCE)").format(sql.Identifier(name)))

    def _execute_sql(self, statement: sql.Composed) -> None:
        with psycopg.connect(self.url().replace(SCHEME, "postgresql://", 1), autocommit=True) as connection:
            connection.execute(statement)

    def start(self) -> None:
        if len(os.fsencode(self.folder)) > _MAX_SOCKET_FOLDER_BYTES or {",", '"', "\n"} & set(
            str(self.folder)
        ):
            raise EmbeddedError(
                f"{self.folder} cannot hold a unix socket. Choose a folder (or TMPDIR) whose path has "
                f"at most {_MAX_SOCKET_FOLDER_BYTES} bytes, and no comma or double quote."
            )
        if not (self.folder / "PG_VERSION").exists():
            self._create()
        elif self._execute([self._program("pg_ctl"), "status", "-D", self.folder]).returncode == 0:
            raise EmbeddedError(f"A server is already running in {self.folder}, at {self.url()}")
        settings = {**self.settings, "unix_socket_directories": f'"{self.folder}"'}
        (self.folder / "workhorse.conf").write_text(
            "".join(f"{name} = {_literal(value)}\n" for name, value in settings.items()), "utf-8"
        )
        self._give_to_server_user(self.folder / "workhorse.conf")
        self._running = True
        # The paths are relative to the data folder, because pg_ctl passes its arguments to a shell.
        self.run("pg_ctl", "start", "--wait", "-D", ".", "--log", "server.log", cwd=self.folder)

    def stop(self, mode: str = "fast") -> None:
        if self._running and (self.folder / "postmaster.pid").exists():
            self.run("pg_ctl", "stop", "--wait", "-D", self.folder, "--mode", mode)
        self._running = False

    def close(self) -> None:
        with self._cleanup:
            self.stop()

    def run(self, program: str, *arguments: object, cwd: Path | str = "/") -> None:
        """Run one of PostgreSQL's programs as the server's user."""
        done = self._execute([self._program(program), *arguments], cwd)
        if done.returncode:
            log = self.folder / "server.log"
            tail = log.read_text("utf-8", "replace").splitlines()[-5:] if log.exists() else []
            raise EmbeddedError("\n".join([f"{program} failed: {done.stderr.strip()}", *tail]))

    def _create(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if any(self.folder.iterdir()):
            raise EmbeddedError(f"{self.folder} is not empty and holds no database. Choose another folder.")
        self._give_to_server_user(self.folder)
        if not self._server_user_can("-w", self.folder):
            raise EmbeddedError(
                f"The server cannot write to {self.folder}. Under root it runs as the user nobody, "
                "so choose a folder that this user can reach."
            )
        # Only the owner can reach the socket, so it needs no password.
        options = ("--auth=trust", f"--username={_USER}", "--encoding=UTF8", "--locale=C", "--no-sync")
        self.run("initdb", *options, "-D", ".", cwd=self.folder)
        with (self.folder / "postgresql.conf").open("a", encoding="utf-8") as configuration:
            configuration.write("include_if_exists = 'workhorse.conf'\n")

    def _program(self, name: str) -> Path:
        if not self._server_user_can("-x", self._programs / name):
            copy = self._temporary_folder()
            self._programs = binaries.copy_installation(self._programs, copy)
            for path in copy.rglob("*"):
                self._give_to_server_user(path)
        return self._programs / name

    def _server_user_can(self, right: str, path: Path) -> bool:
        return self._execute(["/bin/test", right, path]).returncode == 0

    def _execute(self, command: list[Any], cwd: Path | str = "/") -> subprocess.CompletedProcess[str]:
        account = self._account
        return subprocess.run(
            [str(word) for word in command],
            cwd=cwd,
            env={name: value for name, value in os.environ.items() if not name.startswith("PG")},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            user=account.pw_uid if account else None,
            group=account.pw_gid if account else None,
            extra_groups=[] if account else None,
        )

    def _temporary_folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="workhorse-"))
        self._cleanup.callback(shutil.rmtree, folder)
        self._give_to_server_user(folder)
        return folder

    def _give_to_server_user(self, path: Path) -> None:
        if self._account:
            os.lchown(path, self._account.pw_uid, self._account.pw_gid)


def _literal(value: object) -> str:
    return "'" + str(value).replace("\\", "\\\\").replace("'", "''") + "'"
