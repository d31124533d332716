"""Ciphertexts that have been changed, and workers that lack their key."""

import json

import pytest
from celery import chord
from celery.exceptions import ChordError

from celery_workhorse import DecryptionError
from tests.support import wait_until
from tests.support.operating import url_only
from tests.system.contracts.journal import noted
from tests.system.encryption.tasks import MODULE, NEW_KEY, OLD_KEY, keys, received, secret, wait_for_routes

ENCRYPTED = "contract_encrypted"


def body_of(site, result):
    return json.loads(site.query("SELECT body FROM workhorse.message WHERE task_id = %s", result.id)[0][0])


def edit(site, result, change):
    body = body_of(site, result)
    change(body)
    site.query(
        "UPDATE workhorse.message SET body = %s WHERE task_id = %s", json.dumps(body).encode(), result.id
    )


def test_an_altered_moved_or_removed_ciphertext_is_a_dead_letter(site):
    site.settings.update(keys(NEW_KEY))
    tasks = site.app(MODULE).tasks
    intact = tasks["use"].delay("intact", secret("intact"))
    other = body_of(site, intact)[2][ENCRYPTED]

    def flip(ciphertexts):
        text = ciphertexts["/args/-1"]
        ciphertexts["/args/-1"] = text[:40] + ("A" if text[40] != "A" else "B") + text[41:]

    def swap(body):
        first, second = body[2][ENCRYPTED].items()
        body[2][ENCRYPTED] = {first[0]: second[1], second[0]: first[1]}

    def to_another_task(body):
        steps = [step["options"][ENCRYPTED] for step in body[2]["chain"]]
        steps[1].update(steps[0])

    changes = [
        (tasks["use"].s("altered", "x"), lambda body: flip(body[2][ENCRYPTED])),
        (tasks["use"].s("from another message", "x"), lambda body: body[2].update({ENCRYPTED: other})),
        (tasks["use"].s("removed", "x"), lambda body: body[2].pop(ENCRYPTED)),
        (tasks["nested"].s("swapped", [{"number": "1"}, {"number": "2"}]), swap),
        (tasks["use"].starmap([("map", "1"), ("map", "2")]), swap),
        (
            tasks["plain"].s() | tasks["step"].s("step", "x"),
            lambda b: flip(b[2]["chain"][0]["options"][ENCRYPTED]),
        ),
        (
            tasks["plain"].s() | tasks["use"].si("moved", "x") | tasks["fragile"].si("never", "y"),
            to_another_task,
        ),
    ]
    results = []
    for signature, change in changes:
        first = last = signature.delay()
        while first.parent:
            first = first.parent
        edit(site, first, change)
        results.append(last)
    site.worker(MODULE)

    for result in results:
        with pytest.raises(DecryptionError):
            site.app().AsyncResult(result.id).get(30)
    assert intact.get(30) == "intact"
    wait_until(lambda: site.count("dead_letter") == len(changes))
    letters = url_only(site).json("dead", "list")["dead_letters"]
    assert {letter["error_type"] for letter in letters} == {"DecryptionError"}
    assert received(site) == {"intact": [secret("intact")]}


def test_an_operator_without_a_key_reads_the_other_arguments(site):
    result = site.app(MODULE, **keys(NEW_KEY)).tasks["nested"].delay("ann", [{"number": "1", "kind": "visa"}])
    shown = url_only(site).json("tasks", "show", result.id)
    assert shown["call"]["payload"] == {"route": "ann", "cards": [{"kind": "visa"}]}


@pytest.mark.parametrize("held", [[OLD_KEY], []], ids=["another key", "no key"])
def test_a_message_waits_for_a_worker_that_has_its_key(anywhere, held):
    site = anywhere
    tasks = site.app(MODULE, **keys(NEW_KEY, OLD_KEY)).tasks
    lacking = site.worker(MODULE, "--pool=solo", **keys(*held))
    waiting = [
        tasks["use"].delay("own", secret("own")),
        (tasks["issue"].s("result") | tasks["receive"].s()).delay(),
    ]
    assert tasks["plain"].delay().get(30) == "plain"
    lacking.wait_for_log("encryption key")
    # Any key will do for a result, but a worker with none would pass it on in the clear.
    if held:
        wait_for_routes(site, ["result"])
    assert received(site).keys() == ({"result"} if held else set())

    assert lacking.stop() == 0
    site.worker(MODULE, "--pool=solo", **keys(NEW_KEY, OLD_KEY))
    for result in waiting:
        result.get(60)
    assert received(site) == {"own": [secret("own")], "result": [secret("result")]}


def test_a_lost_key_loses_nothing_else_and_a_found_one_loses_nothing(site):
    lost, kept = (site.app(MODULE, **keys(key)).tasks for key in (OLD_KEY, NEW_KEY))
    errback = kept["receive"].s().set(task_id="errback")
    alone = lost["use"].apply_async(("alone", secret("alone")), link_error=errback)
    body = chord([lost["use"].s("member", "x"), lost["plain"].s()], lost["plain"].s()).delay()
    worker = site.worker(MODULE, workhorse_defer_seconds=0.5, **keys(NEW_KEY))

    assert kept["use"].delay("other", secret("other")).get(30) == "other"
    with pytest.raises(DecryptionError, match="is not in workhorse_encryption_keys here") as caught:
        alone.get(60)
    with pytest.raises(ChordError, match=caught.value.missing_key):
        site.app().AsyncResult(body.id).get(60)
    assert site.app().AsyncResult("errback").get(30) is None
    assert received(site).keys() == {"other"}

    worker.kill()
    site.worker(MODULE, **keys(NEW_KEY, OLD_KEY))
    url_only(site)("dead", "redrive", alone.id)
    wait_for_routes(site, ["alone"])
    assert received(site)["alone"] == [secret("alone")]


def test_another_worker_continues_a_chain_from_an_encrypted_finish_on_record(site):
    site.settings.update(keys(OLD_KEY), broker_transport_options={"lease_seconds": 2})
    tasks = site.app(MODULE).tasks
    worker = site.worker(MODULE, "--pool=solo")
    last = (tasks["finishes"].s("record", then_wait=True) | tasks["receive"].s()).delay()
    wait_until(lambda: noted(site, "finished"))
    worker.kill()
    ((record,),) = site.query("SELECT result FROM workhorse.finish_record")
    assert (b"record" in record, b"canary" in record) == (True, False)

    site.worker(MODULE, "--pool=solo")
    last.get(60)
    assert (received(site), noted(site, "finished")) == ({"record": [secret("record")]}, ["record"])


@pytest.mark.parametrize("pool", ["threads", "gevent"])
def test_other_pools_decrypt_too(site, pool):
    site.settings.update(keys(NEW_KEY))
    tasks = site.app(MODULE).tasks
    site.worker(MODULE, f"--pool={pool}")
    tasks["retries"].delay("own", secret("own"))
    chord([tasks["issue"].s("part")], tasks["receive"].s(retry=True)).delay()
    wait_for_routes(site, ["own", "part"])
    assert received(site) == {"own": [secret("own")], "part": [secret("part")]}


def test_a_backend_without_chords_of_its_own_sends_the_body_encrypted(site):
    site.settings.update(
        keys(NEW_KEY), result_backend=f"file://{site.folder}", result_chord_retry_interval=0.1
    )
    tasks = site.app(MODULE).tasks
    chord([tasks["plain"].s()], tasks["step"].s("body", secret("body"))).delay()
    stored = site.query("SELECT task, envelope, body FROM workhorse.message")
    assert ("celery.chord_unlock" in str(stored), "canary" in str(stored)) == (True, False)
    site.worker(MODULE, "--pool=solo")
    wait_for_routes(site, ["body"])
    assert received(site) == {"body": [secret("body")]}
