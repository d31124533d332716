"""Bundles in the database and in the lock file."""

import json
import shutil
from pathlib import Path

import pytest

from celery_workhorse import (
    Contract,
    ContractConflictError,
    ContractTask,
    ContractValidationError,
    Schema,
    Version,
    sync_contracts,
    unchanged,
)
from celery_workhorse.dashboard import create_app
from celery_workhorse.db.database import Database
from tests.support.operating import Console, url_only

RELEASED = Path(__file__).with_name("release_0_1")
RELEASED_TASKS = "tests.system.contracts.release_0_1.tasks"

ORDER = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "properties": {"card": {"$ref": "common.json#/definitions/card"}, "mail": {"format": "email"}},
    "required": ["card"],
}
CARD = {"properties": {"holder": {"maxLength": 5}, "number": {"pattern": "^(?!0)", "x-sensitive": True}}}


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "schemas"
    folder.mkdir()
    (folder / "order.json").write_text(json.dumps(ORDER))
    (folder / "common.json").write_text(json.dumps({"definitions": {"card": CARD}}))
    return folder


def app_with(site, *schemas):
    app = site.app()
    versions = [Version(number, payload=one, migrate=unchanged) for number, one in enumerate(schemas, 1)]

    @app.task(name="order", base=ContractTask, contract=Contract(*versions))
    def order(card, mail=None): ...

    return app


def test_moving_the_folder_is_no_change_and_editing_a_sibling_is_one(site, folder, tmp_path):
    lock = tmp_path / "contracts.lock"
    first = app_with(site, folder / "order.json")
    sync_contracts(first)
    Console(first)("contracts", "check", "--lock", lock, "--update")
    locked = lock.read_bytes()

    moved = folder.rename(tmp_path / "elsewhere")
    second = app_with(site, moved / "order.json")
    sync_contracts(second)
    Console(second)("contracts", "check", "--lock", lock, "--update")
    assert lock.read_bytes() == locked

    sibling = moved / "common.json"
    sibling.write_text(sibling.read_text().replace("5", "6"))
    edited = app_with(site, moved / "order.json")
    assert "edited: Version 1 of order" in Console(edited)("contracts", "check", "--lock", lock, code=1)
    with pytest.raises(ContractConflictError, match="in: payload"):
        sync_contracts(edited)


def test_a_process_with_no_files_validates_and_redacts_by_the_stored_bundle(site, folder):
    sync_contracts(app_with(site, Schema(folder / "order.json", formats=True)))
    shutil.rmtree(folder)
    producer = site.app()
    card = {"holder": "Ann", "number": "4242-4242"}
    for arguments, place in (
        ([{"number": "0"}], "/$defs/common.card/properties/number/pattern"),
        ([card, "no address"], "/properties/mail/format"),
    ):
        with pytest.raises(ContractValidationError) as caught:
            producer.send_task("order", arguments)
        assert caught.value.schema_path == place
    [(from_sql,)] = site.query("SELECT workhorse.enqueue('order', %s, '1')", json.dumps({"card": card}))
    for task_id in (producer.send_task("order", [card]).id, from_sql):
        shown = url_only(site)("tasks", "show", task_id)
        assert "Ann" in shown
        assert "4242-4242" not in shown


def test_a_bundle_that_was_stored_beside_an_outline_is_read_whole(site, folder):
    sync_contracts(app_with(site, folder / "order.json"))
    [(document,)] = site.query("SELECT document FROM workhorse.contracts_view")
    assert document["payload"]["$defs"]["common.card"]["properties"]["number"] == {"pattern": "^(?!0)"}
    outline = {"properties": {"card": True, "mail": True}, "required": ["card"]}
    as_released = {**document, "payload": outline, "full_payload": document["payload"]}
    site.query("UPDATE workhorse.contract_version SET document = %s", json.dumps(as_released))
    sync_contracts(app_with(site, folder / "order.json"))
    with pytest.raises(ContractValidationError, match="number/pattern"):
        site.app().send_task("order", [{"number": "0"}])


def test_the_dashboard_shows_a_change_in_a_sibling_among_many_equal_lines(site, folder):
    schemas = []
    for limit in (5, 6):
        fields = {f"f{index}": {"maxLength": limit if index == 700 else 5} for index in range(2000)}
        copy = shutil.copytree(folder, folder.with_name(f"v{limit}"))
        (copy / "common.json").write_text(json.dumps({"definitions": {"card": {"properties": fields}}}))
        schemas.append(copy / "order.json")
    sync_contracts(app_with(site, *schemas))
    page = create_app(site.url, password=None).test_client().get("/contracts?task=order").text
    assert (page.count("<del>"), page.count("<ins>"), page.count("unchanged lines")) == (1, 1, 2)
    assert "f700" in page


def test_a_lock_file_of_the_last_release_only_gains_what_guards_plain_tasks(site, tmp_path):
    lock = Path(shutil.copy(RELEASED / "contracts.lock", tmp_path))
    console = Console(site.app(RELEASED_TASKS))
    assert "match" in console("contracts", "check", "--lock", lock)
    console("contracts", "check", "--lock", lock, "--update")
    updated = json.loads(lock.read_text())
    assert updated.pop("signatures")
    del updated["hints"], updated["queues"]
    assert json.dumps(updated, indent=2) + "\n" == (RELEASED / "contracts.lock").read_text()


def test_versions_stored_by_the_last_release_stay_as_they_are(site):
    Database.at(site.url).run("SELECT 1")
    stored = json.loads((RELEASED / "stored.json").read_text())
    for row in stored["contract_version"]:
        site.query("INSERT INTO workhorse.contract_version VALUES (%s, %s, %s)", *row)
    for row in stored["contract_policy"]:
        site.query("INSERT INTO workhorse.contract_policy VALUES (%s, %s, %s, NULL, %s, %s)", *row)
    sync_contracts(site.app(RELEASED_TASKS))
    versions = "SELECT task, version, document::text FROM workhorse.contract_version ORDER BY 1, 2"
    assert list(map(list, site.query(versions))) == stored["contract_version"]
    revisions = site.query("SELECT revision FROM workhorse.contract_policy ORDER BY task")
    assert revisions == [(row[-1],) for row in stored["contract_policy"]]
    with pytest.raises(ContractValidationError):
        site.app().send_task("plant", ["oak", None])
