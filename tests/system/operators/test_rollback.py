from celery import chain, chord

from tests.support import wait_until
from tests.support.operating import Console, url_only
from tests.system.operators.releases import MODULE, received


def test_after_a_pin_and_a_downgrade_old_code_finishes_the_queue(site):
    new = site.app(MODULE, release="two")
    send, log = new.tasks["mail.send"], new.tasks["mail.log"]
    single = [send.delay(f"user{n}", "hunter2") for n in range(10)]
    single.append(send.apply_async(["packed", "hunter2"], compression="gzip"))
    chained = chain(send.s("first"), log.s("step"), send.si("last", "hunter2")).delay()
    whole_chord = chord([send.s("left"), send.s("right")], log.s("body")).delay()
    tomorrow = send.apply_async(["tomorrow"], countdown=86400)
    console, with_new_code, with_old_code = (
        url_only(site),
        Console(new),
        Console(site.app(MODULE, release="one")),
    )

    site.worker(MODULE, release="one")
    wait_until(lambda: site.count("tasks_view WHERE state = 'blocked'") == 14)
    (finding,) = console.json("doctor", code=1)["findings"]
    assert (finding["check"], "version 2 of mail.send" in finding["trouble"]) == ("unknown_version", True)
    assert "contracts rollback mail.send --to 1" in with_old_code("contracts", "check", code=1)
    assert "contracts pin mail.send 1" in with_new_code(
        "contracts", "downgrade", "mail.send", "--to", 1, code=1
    )

    # The later steps first: the old worker runs each message as soon as it can.
    for task, messages in (("mail.log", 3), ("mail.send", 15)):
        console("contracts", "pin", task, 1)
        assert with_new_code.json("contracts", "downgrade", task, "--to", 1)["downgraded"] == messages
    late = send.delay("late")

    assert [result.get(timeout=30)["sent"] for result in [*single, chained, late]] == [
        *(f"user{n}" for n in range(10)),
        *("packed", "last", "late"),
    ]
    assert whole_chord.get(timeout=30) == "body"
    calls = received(site)
    assert len(calls) == 18
    assert {"to": "last", "token": "hunter2", "note": None} in calls
    assert {"parent": {"sent": "first", "receipt": ""}, "tag": "step"} in calls
    waiting = console.json("tasks", "show", tomorrow.id)
    assert (waiting["task"]["state"], waiting["task"]["version"]) == ("scheduled", 1)
    assert waiting["call"]["payload"] == {"to": "tomorrow"}
    assert site.count("dead_letter") == 0
    assert "Safe to deploy" in with_old_code("contracts", "check")
    assert console("doctor") == "No trouble found.\n"


def test_whole_steps_bodies_and_callbacks_of_a_new_call_are_written_in_the_selected_version(site):
    console = Console(site.app(MODULE, release="two"))
    console("contracts", "sync")
    console("contracts", "pin", "mail.send", 1)
    new = site.app(MODULE, release="two")
    send, echo = new.tasks["mail.send"], new.tasks["echo"]
    callback = send.si("callback", "hunter2")
    results = [
        chain(echo.s(), send.si("step", "hunter2")).delay(),
        chord([echo.s(), echo.s()], send.si("body", "hunter2")).delay(),
        callback.freeze(),
    ]
    echo.apply_async(link=callback)
    assert "hunter2" not in url_only(site)("tasks", "show", results[0].parent.id)

    worker = site.worker(MODULE, release="one")
    assert [result.get(timeout=30)["sent"] for result in results] == ["step", "body", "callback"]
    assert "hunter2" not in worker.wait_for_log("succeeded", 7)
