"""The gate, a rollback, a rename and the testing tools, on payloads that are encrypted."""

import pytest
from celery.signals import before_task_publish

from celery_workhorse import Contract, ContractTask, Version
from celery_workhorse.task.registry import ContractRegistry
from celery_workhorse.testing import Broker
from celery_workhorse.worker.history import redact_again
from tests.support import wait_until
from tests.support.operating import Console, dead_letter
from tests.system.contracts.journal import note, noted
from tests.system.encryption.tasks import MODULE, NEW_KEY, OLD_KEY, keys, received, secret, wait_for_routes


def without_dashes(payload):
    return {"card": payload["card"].replace("-", "")}


def register(app):
    """Version 2, if there is one, takes only a card number that is all digits."""
    migrate, name, options = app.conf.test_task
    digits = {"properties": {"card": {"type": "string", "pattern": "^[0-9]+$"}}}
    later = [Version(2, payload=digits, migrate=migrate)] if migrate else []
    contract = Contract(Version(1, sensitive_payload_keys=["card"], parameters=["card"]), *later)

    @app.task(name=name, base=ContractTask, contract=contract, **options)
    def pay(card):
        note(app, "paid", card)

    @app.task(name="first")
    def first():
        pass


def settings_with(migrate=None, name="pay", held=(NEW_KEY,), **options):
    return {"test_task": (migrate, name, options), **keys(*held)}


def app_with(site, *arguments, **options):
    return site.app(__name__, **settings_with(*arguments, **options))


def send_three_ways(app):
    pay = app.tasks["pay"]
    return [
        pay.delay("12-34"),
        (app.tasks["first"].s() | pay.si("56-78")).delay(),
        pay.map(["90-12"]).delay(),
    ]


def test_the_gate_migrates_the_real_values(site):
    send_three_ways(app_with(site))
    assert Console(app_with(site, without_dashes)).json("contracts", "check")["not_tried"] == []
    printed = Console(app_with(site, lambda payload: payload))("contracts", "check", code=1)
    assert "1 queued call, 2 embedded signatures would fail" in printed
    assert "12-34" not in printed


@pytest.mark.parametrize("held", [[], [OLD_KEY]])
def test_without_the_key_the_gate_says_what_it_could_not_try_and_still_finds_a_dropped_task(site, held):
    send_three_ways(app_with(site))
    verdict = Console(app_with(site, lambda payload: payload, held=held)).json("contracts", "check", code=1)
    assert ({problem["kind"] for problem in verdict["problems"]}, verdict["tried"]) == ({"unproved"}, 1)
    assert [line.partition(" the key ")[0] for line in verdict["not_tried"]] == [
        "1 call of celery.map of pay, because this app lacks",
        "2 calls of pay, because this app lacks",
    ]
    printed = Console(app_with(site, name="other", held=held))("contracts", "check", code=1)
    assert "no task pay. It is carried by 1 queued call, 2 embedded signatures" in printed


def test_the_gate_finds_an_altered_ciphertext(site):
    app = app_with(site)
    app.tasks["pay"].delay("1")
    site.query(
        "UPDATE workhorse.message "
        "SET body = convert_to(replace(convert_from(body, 'UTF8'), ':id:', ':id:AAAA'), 'UTF8')"
    )
    assert "It has been altered" in Console(app)("contracts", "check", code=1)


def test_a_renamed_task_decrypts_what_was_sent_under_its_old_name(site):
    send_three_ways(app_with(site))
    renamed = settings_with(without_dashes, "charge", [OLD_KEY, NEW_KEY], previous_names=["pay"])
    assert Console(site.app(__name__, **renamed)).json("contracts", "check")["not_tried"] == []
    site.worker(__name__, "--pool=solo", **renamed)
    wait_until(lambda: len(noted(site, "paid")) == 3)
    assert sorted(noted(site, "paid")) == ["1234", "5678", "9012"]


def test_a_call_by_a_previous_name_is_encrypted(anywhere):
    renamed = settings_with(name="charge", previous_names=["pay"])
    app = anywhere.app(__name__, **renamed)
    published = []

    def record(body, headers, **_):
        published.append(repr((body, headers)))

    before_task_publish.connect(record, weak=False)
    try:
        app.send_task("pay", ["card-1"])
        app.send_task("pay", kwargs={"card": "card-2"})
        (app.tasks["first"].s() | app.signature("pay", ["card-3"], immutable=True)).delay()
    finally:
        before_task_publish.disconnect(record)
    assert [text for text in published if "card-" in text] == []
    anywhere.worker(__name__, "--pool=solo", **renamed)
    wait_until(lambda: sorted(noted(anywhere, "paid")) == ["card-1", "card-2", "card-3"])


def test_what_was_sent_before_a_rename_has_the_secrets_of_the_new_task(site):
    sent = site.app().send_task("pay", kwargs={"card": "card-1", "note": "rent"})
    renamed = Console(app_with(site, name="charge", previous_names=["pay"]))
    assert renamed.json("keys", "list")["plain"]["messages"] == 1
    renamed("contracts", "sync")
    site.query(
        "INSERT INTO workhorse.attempt (task, task_id, queue, attempt, enqueued_at, finished_at, outcome, "
        "arguments) VALUES ('pay', 'earlier', 'celery', 1, now(), now(), 'succeeded', "
        """'[[],{"card":"card-0","note":"rent"}]')"""
    )
    while redact_again(ContractRegistry.of(site.app()).database):
        pass
    assert site.query("SELECT arguments FROM workhorse.attempt") == [(b'[[],{"note":"rent"}]',)]

    without_code = Console(site.app())
    shown = without_code("tasks", "show", sent.id)
    assert "rent" in shown
    assert "card-1" not in shown
    assert without_code.json("keys", "list")["plain"]["messages"] == 1
    renamed("keys", "rotate")
    assert "card-1" not in repr(site.query("SELECT envelope, body FROM workhorse.message"))


def test_the_testing_broker_shows_and_runs_the_real_payload(site):
    app = app_with(site)
    with Broker(app, site.url) as broker:
        app.tasks["pay"].delay("1234")
        broker.assert_enqueued("pay", card="1234")
        broker.drain()
    assert noted(site, "paid") == ["1234"]


def test_a_rollback_downgrades_encrypted_calls_or_names_those_whose_key_it_lacks(site):
    app = site.app(MODULE, test_current=2, **keys(NEW_KEY))
    versioned = app.tasks["versioned"]
    queued = versioned.delay("queued", secret("queued"))
    (app.tasks["plain"].s() | versioned.si("step", secret("step"))).delay()
    dead_letter(site, versioned.delay("dead", secret("dead")))

    printed = Console(site.app(MODULE, test_current=2))(
        "contracts", "rollback", "versioned", "--to", 1, code=1
    )
    assert "Left 3" in printed
    assert f"{queued.id}: A sensitive value of versioned cannot be decrypted. Its key" in printed

    Console(app)("contracts", "rollback", "versioned", "--to", 1)
    stored = site.query(
        "SELECT envelope, body FROM workhorse.message "
        "UNION ALL SELECT envelope, body FROM workhorse.dead_letter"
    )
    assert [b"/kwargs/pin" in body and b"/original/payload/token" in body for _, body in stored] == [True] * 3
    assert "canary" not in str(stored)
    Console(app)("dead", "redrive", "--all")
    site.worker(MODULE, "--pool=solo", **keys(NEW_KEY))
    wait_for_routes(site, ["queued", "step", "dead"])
    assert received(site) == {route: [secret(route)] for route in ("queued", "step", "dead")}
