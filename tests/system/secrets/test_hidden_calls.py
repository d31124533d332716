"""What an app hides, what a task inherits, and the settings that say more or less."""

import datetime
import json
import uuid

import pytest
from celery import Celery, chain, signals
from celery.app.amqp import AMQP

from celery_workhorse import SENSITIVE_KEYS
from celery_workhorse.encryption.keyring import new_key
from tests.support import wait_until
from tests.support.operating import Console, dead_letter, url_only
from tests.system.contracts.journal import noted
from tests.system.secrets.tasks import CANARY, HARMLESS, MODULE
from tests.system.secrets.test_canary import (
    SECRET,
    by_every_route,
    every_table,
    ids_in,
    leaks,
    shown_by_pages,
    wait_until_idle,
)

KEYS = {"workhorse_encryption_keys": [new_key()]}


@pytest.fixture(scope="module")
def worker(shared_site):
    shared_site.settings.update(accept_content=["json", "pickle", "sealed"], workhorse_history="full")
    return shared_site.worker(MODULE, "--pool=solo", **KEYS)


class OwnReprs(AMQP):
    def as_task_v2(self, *args, **options):
        return super().as_task_v2(*args, **{**options, "argsrepr": "(...)"})


def send_hidden(site, way, how, **options):
    """No name says that ``number`` is secret."""
    app = site.app(MODULE)
    arguments = (HARMLESS, SECRET, how)

    def hide(headers, **_):
        headers["argsrepr"] = repr((HARMLESS, "***", how))

    if way == "option":
        options["argsrepr"] = "(hidden)"
    elif way == "header":
        options["headers"] = {"argsrepr": "(hidden)"}
    elif way == "serializer":
        options["serializer"] = "sealed"
    elif way == "subclass":
        app.amqp = OwnReprs(app)
    elif way == "short":
        app.amqp.argsrepr_maxsize = 1
    elif way == "signal":
        signals.before_task_publish.connect(hide, weak=False)
    elif way == "stock Celery":
        return publish_as_stock_celery(app, "open", arguments, argsrepr="(hidden)", **options)
    try:
        return app.tasks["open"].apply_async(arguments, **options)
    finally:
        signals.before_task_publish.disconnect(hide)


def publish_as_stock_celery(app, name, args, kwargs=None, **options):
    result = app.AsyncResult(str(uuid.uuid4()))
    message = app.amqp.as_task_v2(result.id, name, args, kwargs, **options)
    with app.producer_or_acquire() as producer:
        producer.publish(message.body, headers=message.headers, routing_key="celery")
    return result


@pytest.mark.parametrize(
    "way", ["option", "header", "signal", "subclass", "short", "serializer", "stock Celery"]
)
def test_what_the_app_hides_is_neither_kept_nor_shown(shared_site, worker, way):
    site, console = shared_site, url_only(shared_site)
    results = [send_hidden(site, way, how) for how in ("succeeds", "fails", "retries", "returns")]
    results.append(send_hidden(site, way, "waits", countdown=3600))
    usual = site.app(MODULE).tasks["audit"].delay(HARMLESS, "usual")
    wait_until_idle(site)
    assert results[1].result.args == (f"{HARMLESS} gave {SECRET}",)

    shown = [console("tasks", "show", result.id) for result in results]
    assert ["open" in text for text in shown] == [True] * 5
    assert "ValueError" in console("dead", "show", results[1].id)
    assert "usual" in console("tasks", "show", usual.id)
    assert CANARY not in console.transcript
    kept = site.query("SELECT DISTINCT task FROM workhorse.attempt WHERE arguments IS NOT NULL")
    assert (("audit",) in kept, ("open",) in kept) == (True, False)
    assert CANARY not in str(
        site.query("SELECT envelope, error FROM workhorse.dead_letter WHERE task = 'open'")
    )


def test_pickled_arguments_are_not_kept(shared_site, worker):
    result = shared_site.app(MODULE).tasks["open"].apply_async(["ann", SECRET], serializer="pickle")
    assert result.get(timeout=30) == "ann"
    wait_until_idle(shared_site)
    assert shared_site.query("SELECT arguments FROM workhorse.attempt WHERE task_id = %s", result.id) == [
        (None,)
    ]


def test_the_call_of_a_producer_without_this_package_is_shown_as_far_as_its_names_are_known(shared_site):
    app = shared_site.app(MODULE)
    odd = {"at": datetime.datetime.now(), "id": uuid.uuid4(), "pair": (1.5, HARMLESS), "text": "é\n" * 900}
    result = publish_as_stock_celery(app, "login", ["ann", SECRET], {"how": odd}, countdown=3600)
    bare, known = (
        one.json("tasks", "show", result.id)["call"] for one in (url_only(shared_site), Console(app))
    )
    assert (bare["args"], bare["hidden_keys"]) == ([], ["unnamed arguments"])
    assert (known["args"], known["hidden_keys"]) == (["ann"], ["password"])
    assert bare["payload"]["how"]["pair"] == known["payload"]["how"]["pair"] == [1.5, HARMLESS]


def test_what_an_earlier_release_has_stored_is_hidden_from_a_command_that_has_only_the_url(site):
    app, console = site.app(MODULE), url_only(site)
    failed = publish_as_stock_celery(app, "login", ["ann", SECRET], {"how": HARMLESS})
    error = ValueError(f"{HARMLESS} gave {SECRET}")
    dead_letter(site, failed, error=repr(error))
    app.backend.mark_as_failure(failed.id, error, traceback=str(error))
    site.worker(MODULE, "--pool=solo")
    done = app.tasks["audit"].delay("ann", "")
    wait_until_idle(site)
    kept = json.dumps([["ann", SECRET], {"how": HARMLESS, "note": {"token": f"t-{CANARY}"}}])
    site.query("UPDATE workhorse.attempt SET arguments = %s", kept.encode())

    shown = {result.id: str(console.json("tasks", "show", result.id)) for result in (failed, done)}
    assert leaks(shown) == {}


@pytest.mark.faults
@pytest.mark.parametrize("pool", ["threads", "gevent"])
def test_every_route_works_with_every_argument_encrypted(site, pool):
    site.settings.update(workhorse_sensitive_keys=["*"], **KEYS)
    app = site.app(MODULE)
    results, failed = by_every_route(site, app), by_every_route(site, app, "fails")
    assert HARMLESS not in every_table(site)["message"]
    worker = site.worker(MODULE, f"--pool={pool}")
    wait_until_idle(site)
    assert {result.state for result in results} == {"SUCCESS"}
    assert {result.state for result in failed} == {"FAILURE"}
    assert {secret for _, secret in noted(site, "got")} == {SECRET}
    assert CANARY not in worker.wait_for_log("[hidden] gave [hidden]")


def test_a_task_without_a_contract_hides_what_its_parent_did(site):
    worker = site.worker(MODULE, "--pool=solo", workhorse_history="full")
    app = site.app(MODULE)
    parent, heir = app.tasks["look_up"].s(HARMLESS, SECRET), app.tasks["heir"]
    returns, raises, _ = (
        chain(parent.clone(), heir.s(how)).delay() for how in ("returns", "raises", "calls")
    )
    assert returns.get(timeout=30) == {"user": HARMLESS, "iban": SECRET, "copy": SECRET, "pin": 7391}
    with pytest.raises(ValueError, match=CANARY):
        raises.get(timeout=30)
    wait_until_idle(site)
    worker.stop()

    ids, console = ids_in(site), url_only(site)
    assert site.count("attempt WHERE task = 'audit'") == 2
    assert console.json("tasks", "show", returns.id)["result"]["value"] == {
        "user": HARMLESS,
        "copy": "[hidden]",
    }
    for task_id in ids:
        console("tasks", "show", task_id)
    seen = {"log": worker.log, "commands": console.transcript, "pages": shown_by_pages(site, ids)}
    assert leaks({**seen, "history": every_table(site)["attempt"]}) == {}
    assert "'pin'" not in worker.log


@pytest.mark.parametrize(
    ("patterns", "args", "payload"),
    [
        (None, [], {"user": "ann", "note": {"IBAN": "DE-8937"}}),
        ([*SENSITIVE_KEYS, "iban"], [], {"user": "ann", "note": {}}),
        (["*"], [], {}),
    ],
)
def test_the_apps_own_patterns_reach_a_command_that_has_only_the_url(shared_site, patterns, args, payload):
    audit = shared_site.app(MODULE, workhorse_sensitive_keys=patterns).tasks["audit"]
    result = audit.apply_async(
        [], {"user": "ann", "note": {"IBAN": "DE-8937", "token": SECRET}}, countdown=3600
    )
    call = url_only(shared_site).json("tasks", "show", result.id)["call"]
    assert (call["args"], call["payload"]) == (args, payload)


def test_an_empty_list_turns_the_names_off_except_for_a_command_that_has_only_the_url(shared_site):
    app = shared_site.app(MODULE, workhorse_sensitive_keys=[])
    result = app.tasks["login"].apply_async([HARMLESS, SECRET], countdown=3600)
    ((envelope,),) = shared_site.query("SELECT envelope FROM workhorse.message WHERE task_id = %s", result.id)
    assert CANARY in json.loads(envelope)["headers"]["argsrepr"]
    assert CANARY in Console(app)("tasks", "show", result.id)
    assert leaks({"command": url_only(shared_site)("tasks", "show", result.id)}) == {}


@pytest.mark.parametrize("program", ["worker", "beat"])
def test_a_bad_pattern_stops_a_process_at_its_start(site, program):
    process = getattr(site, program)(
        "tests.system.broker.tasks", wait=False, workhorse_sensitive_keys=["key[0"]
    )
    assert process.popen.wait(60) != 0
    assert "ConfigurationError" in process.log
    assert "workhorse_sensitive_keys has 'key[0'" in process.log


def test_celery_batches_gets_real_values_from_encrypted_messages(shared_site, worker):
    batch = shared_site.app(MODULE, **KEYS).tasks["batch"]
    waiting = batch.apply_async([HARMLESS], {"token": SECRET}, countdown=3600)
    batch.delay(1, token=SECRET)
    batch.delay({"password": SECRET})
    wait_until(lambda: len(noted(shared_site, "batched")) == 2)
    assert noted(shared_site, "batched") == [[[1], {"token": SECRET}], [[{"password": SECRET}], {}]]
    wait_until(lambda: shared_site.count("message WHERE task = 'batch'") == 1)
    stored = shared_site.query("SELECT * FROM workhorse.message WHERE task_id = %s", waiting.id)
    assert leaks({"message": str(stored)}) == {}


def test_keys_rotate_encrypts_what_was_queued_before_there_were_keys(site):
    result = site.app(MODULE).tasks["login"].delay(HARMLESS, SECRET)
    publish_as_stock_celery(site.app(MODULE), "login", [HARMLESS, SECRET])
    assert CANARY in every_table(site)["message"]
    Console(site.app(MODULE, **KEYS))("keys", "rotate")
    assert (
        leaks({"messages": every_table(site)["message"], "shown": url_only(site)("tasks", "show", result.id)})
        == {}
    )
    site.worker(MODULE, "--pool=solo", **KEYS)
    wait_until(lambda: noted(site, "got") == [("succeeds", SECRET)] * 2)


def test_an_imported_call_is_hidden_until_its_contract_is_known(site, redis_url):
    with Celery(broker=redis_url, set_as_current=False) as old:
        secret = old.send_task("look_up", [], {"user": HARMLESS, "iban": SECRET}, countdown=3600).id
        plain = old.send_task("audit", [], {"user": HARMLESS, "note": ""}, countdown=3600).id
    bare = url_only(site)
    bare("migrate")
    bare("queues", "import", redis_url, "celery", "--workers-stopped")
    assert "no worker has said yet" in bare("tasks", "show", secret)
    assert CANARY not in bare.transcript
    assert leaks({"with the app": Console(site.app(MODULE))("tasks", "show", secret)}) == {}

    site.worker(MODULE, "--pool=solo")
    wait_until(lambda: HARMLESS in bare("tasks", "show", plain))
    assert leaks({"with the URL": bare("tasks", "show", secret)}) == {}


def test_a_unique_key_is_keyed_wherever_the_producer_has_keys(site):
    old, new, other = new_key(), new_key(), new_key()

    def is_repeat(*keys):
        audit = site.app(MODULE, workhorse_encryption_keys=list(keys)).tasks["audit"]
        return audit.apply_async(["ann", ""], unique_key="4111111111111111").duplicate

    # Whoever lacks the key cannot come to the same digest, and a rotation does not lose it.
    assert [is_repeat(old), is_repeat(new, old), is_repeat(), is_repeat(other)] == [False, True, False, False]
