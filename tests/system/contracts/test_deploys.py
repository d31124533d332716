"""Tasks that outlive the code that sent them."""

import json

import pytest
from celery import chain, chord, group

from celery_workhorse import ContractUnavailableError, ContractValidationError, sync_contracts
from tests.support import wait_until
from tests.system.contracts.journal import noted
from tests.system.contracts.releases import MODULE


def release(site, number, **contract):
    return site.app(MODULE, test_release=number, test_contract=contract)


def worker(site, number, *arguments, oldest=1, **contract):
    arguments = arguments or ["--pool=solo"]
    return site.worker(MODULE, *arguments, test_release=number, test_oldest=oldest, test_contract=contract)


def send_from_plain_celery(site, *signatures):
    """As a process would that has never heard of this package."""
    app = site.app()
    results = []
    for signature in signatures:
        steps = [app.signature(name, args) for name, args in signature]
        results.append([step.freeze() for step in steps][-1])
        message = app.amqp.as_task_v2(steps[0].id, steps[0].task, steps[0].args, chain=steps[:0:-1])
        with app.producer_or_acquire() as producer:
            queue = app.amqp.queues["celery"]
            producer.publish(message.body, headers=message.headers, routing_key="celery", declare=[queue])
    return results


def test_a_parameter_added_in_the_middle_shifts_nothing_and_a_retry_migrates_once(anywhere):
    with_headers = release(anywhere, 1).tasks["signup"].delay("flaky-ann", "a@x", True)
    plain, step = send_from_plain_celery(
        anywhere,
        [("signup", ("flaky-bob", "b@x", True))],
        [("echo", ("flaky-cy",)), ("signup", ("c@x", True))],
    )
    # With two processes, Celery's Redis backend can store a RETRY over the next attempt's success.
    worker(anywhere, 2, "--pool=prefork", "--concurrency=1")

    assert [result.get(30) for result in (with_headers, plain, step)] == [
        "flaky-ann@2",
        "flaky-bob@2",
        "flaky-cy@2",
    ]
    assert sorted((c["user"], c["retries"], c["site"], c["is_new"]) for c in noted(anywhere, "signup")) == [
        (f"flaky-{name}@2", retries, "main", True) for name in ("ann", "bob", "cy") for retries in (0, 1)
    ]


def test_the_stored_order_names_the_arguments_of_a_message_that_has_no_label(site):
    sync_contracts(release(site, 1))
    results = send_from_plain_celery(
        site, [("signup", ("ann", "a@x", True))], [("echo", ("bob",)), ("signup", ("b@x", True))]
    )
    site.worker(MODULE, "--pool=prefork", test_release=2, test_shuffled=True)

    assert [result.get(30) for result in results] == ["ann@2", "bob@2"]


def test_every_canvas_written_by_old_code_runs_on_code_two_versions_later(anywhere):
    old = release(anywhere, 1)
    signup, echo, join, charge = (old.tasks[name] for name in ("signup", "echo", "join", "charge"))
    stored = json.dumps(signup.s("stored", "s@x", False))
    results = {
        "chain": chain(echo.s("step"), signup.s("e@x", True), signup.s("f@x", False)).delay(),
        "group": group(signup.s(name, "g@x", True) for name in "ab").delay(),
        "chord": chord(
            [signup.s(name, "h@x", True) for name in "cd"], join.s() | signup.s("i@x", True)
        ).delay(),
        "by name": (old.signature("echo", ["named"]) | old.signature("signup", ["n@x", True])).delay(),
        "map": charge.map([1, 2]).delay(),
        "starmap": signup.starmap([("m", "m@x", True)]).delay(),
        "chunks": charge.chunks([(3,), (4,), (5,)], 2).apply_async(),
    }
    echo.apply_async(["linked"], link=signup.s("l@x", True))
    old.tasks["fail"].apply_async(link_error=old.tasks["alarm"].s("ops"))
    results["stored"] = release(anywhere, 3).signature(json.loads(stored)).delay()
    worker(anywhere, 3)

    # Each result is in version 1's shape too: a string, not release 3's object.
    assert {route: result.get(30) for route, result in results.items()} == {
        "chain": "step@2@2",
        "group": ["a@2", "b@2"],
        "chord": "c@2+d@2@2",
        "by name": "named@2",
        "map": [100, 200],
        "starmap": ["m@2"],
        "chunks": [[300, 400], [500]],
        "stored": "stored@2",
    }
    wait_until(lambda: "linked@2" in [call["user"] for call in noted(anywhere, "signup")])
    assert noted(anywhere, "alarm") == [("KeyError('gone')", ["ops"])]


def test_a_newer_version_waits_for_a_worker_that_has_it(anywhere):
    old = worker(anywhere, 1)
    result = (
        release(anywhere, 2).tasks["signup"].apply_async(("ann", "a@x", "shop", True), compression="zlib")
    )
    old.wait_for_log(
        "deferred for one that has", count=1 if anywhere.url == anywhere.settings["broker_url"] else 2
    )
    assert release(anywhere, 1).tasks["echo"].delay("not held up").get(30) == "not held up"
    assert result.state == "PENDING"
    worker(anywhere, 2)
    if anywhere.settings["broker_url"].startswith("redis"):
        # There it is chance who gets it next; what the old worker holds must survive its end.
        old.stop()

    assert result.get(60) == "ann"
    assert noted(anywhere, "signup") == [
        {"user": "ann", "email": "a@x", "site": "shop", "is_new": True, "release": 2, "retries": 0}
    ]
    assert old.log.count("deferred for one that has") < 8


def test_a_newer_version_fails_as_unavailable_once_it_has_waited_long_enough(site):
    site.worker(MODULE, "--pool=solo", test_release=1, workhorse_defer_seconds=0.5)
    new = release(site, 2)
    results = [new.tasks["signup"].delay("ann", "a@x", "shop", True), new.tasks["charge"].map([1]).delay()]

    for result, task in zip(results, ("signup", "charge"), strict=True):
        with pytest.raises(ContractUnavailableError) as caught:
            result.get(30)
        assert (caught.value.task, caught.value.version) == (task, 2)
    wait_until(lambda: site.count("dead_letter") == 2)
    assert noted(site, "signup") == noted(site, "charge") == []


def test_on_newer_run_drops_what_the_function_cannot_take_and_a_retired_version_fails_at_once(site):
    retired = release(site, 1).tasks["signup"].delay("old", "o@x", True)
    newer = release(site, 3).tasks["charge"].delay(7)
    unfit = release(site, 3).tasks["signup"].delay("new", "n@x", "shop", True)
    worker(site, 2, oldest=2, on_newer="run")

    assert newer.get(30) == 7
    with pytest.raises(ContractValidationError, match="'email' is required"):
        unfit.get(30)
    with pytest.raises(ContractUnavailableError, match=r"Version 1 of signup .* \[2\]"):
        retired.get(30)
    wait_until(lambda: site.count("dead_letter WHERE contract_version = '1'") == 1)
    assert noted(site, "signup") == []


def test_a_downgraded_call_runs_on_old_code_and_loses_nothing_on_new_code(anywhere):
    producer = release(anywhere, 2, current=1).tasks["signup"]
    producer.apply_async(("flaky-ann@2", "a@x", "shop", True), queue="old")
    producer.apply_async(("flaky-bob@2", "b@x", "shop", True), queue="new")
    worker(anywhere, 1, "--pool=solo", "--queues=old")
    worker(anywhere, 2, "--pool=solo", "--queues=new")

    wait_until(lambda: len(noted(anywhere, "signup")) == 4)
    assert {(c["release"], c["user"], c.get("site")) for c in noted(anywhere, "signup")} == {
        (1, "flaky-ann", None),
        (2, "flaky-bob@2", "shop"),
    }


def test_workers_with_different_task_names_share_a_queue(site):
    for number in (1, 2):
        worker(site, number)
    app = site.app()
    for index in range(50):
        for number in (1, 2):
            app.send_task(f"only_in_release_{number}", [index], ignore_result=True)

    wait_until(lambda: len(noted(site, "only")) >= 100)
    assert sorted(noted(site, "only")) == [(number, index) for number in (1, 2) for index in range(50)]


def test_a_rolling_deploy_through_three_releases_runs_every_task_once_with_the_right_values(site):
    sent, chains = {}, []

    def send(app, count):
        """The user's name says which release wrote the call."""
        number = app.conf.test_release
        signup = app.tasks["signup"]
        for _ in range(count):
            email = f"{len(sent)}@x"
            sent[email] = number
            own = (email, True) if number == 1 else (email, "shop", True)
            user = f"r{number}" if number == 1 else f"r{number}@2"
            if len(sent) % 25:
                signup.apply_async((user, *own), ignore_result=True)
            else:
                chains.append((app.tasks["echo"].s(user).set(countdown=1) | signup.s(*own)).delay())

    one, two_as_one, two = release(site, 1), release(site, 2, current=1), release(site, 2)
    three_as_two, three = release(site, 3, current=2), release(site, 3)
    first = worker(site, 1)
    send(one, 150)
    send(two_as_one, 150)
    second = worker(site, 2, current=1)
    send(two, 100)
    send(one, 100)
    first.stop()
    send(three_as_two, 150)
    send(three, 100)
    worker(site, 3)
    send(one, 50)
    send(two, 50)
    second.stop()
    for app in (three, two_as_one, one):
        send(app, 50)

    wait_until(
        lambda: site.count("message WHERE task IS NOT NULL") == 0 and len(noted(site, "signup")) >= 1000, 120
    )
    calls = noted(site, "signup")
    assert sorted(call["email"] for call in calls) == sorted(sent)
    for call in calls:
        writer = sent[call["email"]]
        if call["release"] == 1:
            assert (call["user"], call["is_new"]) == (f"r{writer}", True)
        else:
            assert (call["user"], call["site"]) == (f"r{writer}@2", "main" if writer == 1 else "shop")
    assert {call["release"] for call in calls} == {1, 2, 3}
    assert len(sent) == 1000
    assert len([result.get(30) for result in chains]) == 40
    assert site.count("dead_letter") == 0
