import os
import stat
import tempfile
from pathlib import Path

import psycopg
import pytest

from celery_workhorse.embedded import EmbeddedError, Server, binaries
from tests.support import libpq_url


def query(server, statement):
    with psycopg.connect(libpq_url(server.url()), autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None


@pytest.fixture
def reachable_folder():
    """Under root the server runs as nobody, who cannot enter pytest's folders."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def test_the_bundled_server_is_private_and_leaves_nothing(monkeypatch):
    monkeypatch.setattr(binaries, "_system_folders", tuple)
    monkeypatch.delenv(binaries.VARIABLE, raising=False)
    with Server() as server:
        assert query(server, "SHOW server_version").startswith("18")
        assert query(server, "SHOW listen_addresses") == ""
        assert stat.S_IMODE(server.folder.stat().st_mode) == 0o700
    assert not server.folder.exists()


def test_a_chosen_folder_keeps_its_data_and_takes_one_server(reachable_folder):
    folder = reachable_folder / "it's $HOME é"
    with Server(folder) as server:
        query(server, "CREATE TABLE kept AS SELECT 7")
        with pytest.raises(EmbeddedError, match="already running"), Server(folder):
            pass
        assert query(server, "TABLE kept") == 7
    with Server(folder) as server:
        assert query(server, "TABLE kept") == 7


def test_a_folder_with_other_files_is_left_alone(reachable_folder):
    (reachable_folder / "notes.txt").touch()
    with pytest.raises(EmbeddedError, match="not empty"), Server(reachable_folder):
        pass
    assert os.listdir(reachable_folder) == ["notes.txt"]
    assert reachable_folder.stat().st_uid == os.geteuid()


def test_a_path_too_long_for_a_socket_is_named(reachable_folder):
    with pytest.raises(EmbeddedError, match="unix socket"), Server(reachable_folder / ("x" * 100)):
        pass


@pytest.mark.parametrize(("choice", "message"), [("99", "no PostgreSQL 99"), ("/", "holds no PostgreSQL")])
def test_a_choice_that_is_not_there_is_named(monkeypatch, choice, message):
    monkeypatch.setenv(binaries.VARIABLE, choice)
    with pytest.raises(EmbeddedError, match=message):
        Server()
