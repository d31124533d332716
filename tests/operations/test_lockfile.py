import json

import pytest

from tests.support.operating import Console
from tests.support.site import build_app
from tests.system.operators.releases import MODULE


@pytest.fixture
def lock(tmp_path):
    return tmp_path / "contracts.lock"


@pytest.fixture
def check(tmp_path, lock):
    def check(release, *options, code=0):
        # There is no server in this folder.
        settings = {"broker_url": f"workhorse:///none?host={tmp_path}", "test_folder": str(tmp_path)}
        console = Console(build_app(MODULE, {**settings, "release": release}))
        return console("contracts", "check", "--lock", lock, *options, code=code)

    return check


def test_edits_drops_and_unrecorded_versions_are_found_with_no_database(check):
    assert "Add --update" in check("one", code=2)
    assert "recorded: version 1 of mail.send" in check("one", "--update")
    assert "match" in check("one")
    assert "unlocked: Version 2 of mail.send" in check("two", code=1)
    check("two", "--update")
    assert "match" in check("two")
    assert "edited: Version 1 of mail.send" in check("edited", code=1)
    assert "dropped: This code drops version 1 of mail.send" in check("dropped", code=1)
    assert "dropped: version 1 of mail.send" in check("dropped", "--update")
    assert "match" in check("dropped")


def test_an_update_keeps_the_order_of_parameters_that_only_the_file_knows(check, lock):
    check("one", "--update")
    first = json.loads(lock.read_text())["tasks"]["mail.send"]["1"]
    check("two", "--update")
    assert json.loads(lock.read_text())["tasks"]["mail.send"]["1"] == first


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_means_the_same(check, lock, encoding):
    check("two", "--update")
    lock.write_bytes(lock.read_text().replace("\n", "\r\n").encode(encoding))
    assert "match" in check("two")
    assert "edited" in check("edited", code=1)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: "", "not JSON"),
        (lambda text: "[project]\n", "not JSON"),
        (lambda text: '{"name": "web"}', "required property"),
        (lambda text: text.replace('    "mail.send"', '<<<<<<< HEAD\n    "mail.send"'), "merge conflict"),
        (lambda text: text.replace('"2": {', '"1": {'), "the key '1' twice"),
        (lambda text: text.replace('"enforce": true', '"enforce": "no"'), "/enforce"),
        (lambda text: text.replace('"properties"', '"porperties"'), "porperties"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "later celery-workhorse"),
    ],
)
def test_a_file_that_is_no_lock_file_is_named_and_never_overwritten(check, lock, damage, cause):
    check("two", "--update")
    damaged = damage(lock.read_text())
    lock.write_text(damaged)
    assert cause in check("two", code=2)
    assert cause in check("two", "--update", code=2)
    assert lock.read_text() == damaged
