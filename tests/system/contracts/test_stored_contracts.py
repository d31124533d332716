"""Stored contracts, and the selection of the version that new calls are written in."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import group

from celery_workhorse import (
    ConfigurationError,
    Contract,
    ContractConflictError,
    ContractTask,
    ContractUnavailableError,
    ContractValidationError,
    Version,
    sync_contracts,
)
from celery_workhorse.db import contracts
from celery_workhorse.db.database import Database
from tests.system.contracts.releases import MODULE

V1 = ("ann", "a@x", True)
V2 = ("ann", "a@x", "shop", True)


def release(site, number):
    return site.app(MODULE, test_release=number)


def policy(site):
    return contracts.read(Database.at(site.url), "signup")


def pin(site, version):
    contracts.pin(Database.at(site.url), "signup", version, "tester")


def queued_versions(site):
    return [
        version for (version,) in site.query("SELECT contract_version FROM workhorse.message ORDER BY id")
    ]


def edited_release(site):
    app = site.app()

    @app.task(name="signup", base=ContractTask, contract=Contract(Version(1)), shared=False)
    def signup(user, email, is_new): ...

    return app


def test_only_an_explicit_sync_moves_the_policy_backwards_and_an_enqueue_does_not_undo_it(site):
    new = release(site, 2).tasks["signup"]
    new.delay(*V2)
    release(site, 1).tasks["signup"].delay(*V1)
    assert (policy(site).deployed, list(policy(site).documents)) == (2, [1, 2])

    sync_contracts(release(site, 1))
    new.delay(*V2)
    assert policy(site).deployed == 1
    assert queued_versions(site) == ["2", "1", "2"]


def test_releases_that_sync_at_once_agree(site):
    apps = [release(site, number) for number in (3, 1, 2) * 2]
    tasks = [app.tasks["charge"] for app in apps]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda task: task.delay(1), tasks))
    stored = contracts.read(Database.at(site.url), "charge")
    assert (stored.deployed, list(stored.documents)) == (3, [1, 2, 3])


def test_a_pin_reaches_a_running_producer_at_its_next_call_and_survives_syncs(site):
    signup = release(site, 2).tasks["signup"]
    signup.delay(*V2)
    pin(site, 1)
    signup.delay(*V2)
    sync_contracts(release(site, 3))
    group(signup.s(*V2), signup.s(*V2)).delay()
    pin(site, None)
    signup.s(*V2).delay()
    assert queued_versions(site) == ["2", "1", "1", "1", "2"]


def test_a_warm_enqueue_reads_no_contract(site):
    signup, by_name = release(site, 2).tasks["signup"], site.app()
    signup.delay(*V2)
    by_name.send_task("signup", V2)
    site.query("ALTER TABLE workhorse.contract_version RENAME TO out_of_reach")
    signup.delay(*V2)
    by_name.send_task("signup", V2)
    assert queued_versions(site) == ["2"] * 4


def test_a_producer_without_the_task_follows_the_selected_stored_version(site):
    app = site.app()
    app.send_task("signup", ["anything goes before a sync"])
    sync_contracts(release(site, 1))
    with pytest.raises(ContractValidationError, match="for version 1"):
        app.send_task("signup", ["not any more"])
    app.send_task("signup", V1)

    # The cached version refuses this, so it is read again.
    sync_contracts(release(site, 2))
    app.send_task("signup", V2)
    app.send_task("signup", V1, contract_version=1)
    with pytest.raises(ContractUnavailableError):
        app.send_task("signup", V2, contract_version=7)
    with pytest.raises(ContractValidationError, match="payload of signup"):
        (app.signature("echo", ["ann"]) | app.signature("signup", ["a@x", "shop", "no boolean"])).delay()

    # The cached version accepts this, and the enqueue statement finds it stale.
    pin(site, 1)
    with pytest.raises(ContractValidationError, match="for version 1"):
        app.send_task("signup", V2)
    assert queued_versions(site) == [None, "1", "2", "1"]


def test_an_edited_version_is_refused_at_sync_at_enqueue_and_at_worker_start(site):
    sync_contracts(edited_release(site))
    app = release(site, 1)
    with pytest.raises(ContractConflictError, match="add a new version"):
        sync_contracts(app)
    assert [stored.task for stored in contracts.read_all(Database.at(site.url))] == ["signup"]
    with pytest.raises(ContractConflictError) as caught:
        app.tasks["signup"].delay(*V1)
    assert (caught.value.task, caught.value.version) == ("signup", 1)
    app.tasks["charge"].delay(1)

    worker = site.worker(MODULE, "--pool=solo", wait=False, test_release=1)
    assert worker.popen.wait(60) != 0
    assert "contracts forget signup 1" in worker.log
    assert site.count("message WHERE task = 'charge'") == 1


def test_a_forgotten_version_can_be_redefined_and_old_producers_notice(site):
    database = Database.at(site.url)
    old = edited_release(site).tasks["signup"]
    old.delay(*V1)
    with pytest.raises(contracts.PolicyError, match="carried by 1 queued"):
        contracts.forget(database, "signup", 1, "tester")
    site.query("DELETE FROM workhorse.message")
    contracts.forget(database, "signup", 1, "tester")

    release(site, 1).tasks["signup"].delay(*V1)
    with pytest.raises(ContractConflictError):
        old.delay(*V1)


def test_there_is_nothing_to_sync_on_another_broker(site):
    with pytest.raises(ConfigurationError, match="only on a workhorse:// broker"):
        sync_contracts(site.app(MODULE, test_release=1, broker_url="memory://"))


def test_the_commands(site):
    def run(*arguments, module=None):
        return site.celery(module, "workhorse", "contracts", *arguments, test_release=2)

    assert "1, 2" in run("sync", module=MODULE).stdout
    assert run("pin", "signup", 1).returncode == 0
    assert policy(site).pinned == 1
    assert "signup" in run("list").stdout
    for refused, reason in (
        (run("pin", "signup", 5), "no stored version 5"),
        (run("forget", "signup", 1), "pinned"),
    ):
        assert refused.returncode != 0
        assert reason in refused.stderr
    assert run("unpin", "signup").returncode == run("forget", "signup", 2).returncode == 0

    assert (policy(site).deployed, policy(site).pinned, list(policy(site).documents)) == (1, None, [1])
    actions = site.query("SELECT action FROM workhorse.audit WHERE subject = 'signup' ORDER BY id")
    assert actions == [("sync",), ("pin",), ("unpin",), ("forget",)]
