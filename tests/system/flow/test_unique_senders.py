"""Unique calls from hooks, from groups, and from the task that holds the key."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from celery import group
from kombu.exceptions import EncodeError

from celery_workhorse import publish_on
from tests.support import libpq_url, wait_until
from tests.system.flow.tasks import MODULE, most_at_once, runs

_keys = (f"key{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def app(shared_site):
    shared_site.worker(MODULE)
    return shared_site.app(MODULE)


@pytest.fixture
def key():
    return next(_keys)


def alerts(site, key):
    """Each hook sends the same one three times."""
    rows = site.query("SELECT convert_from(body, 'UTF8') FROM workhorse.message WHERE queue = 'alerts'")
    return sorted(body.split('"')[1].split()[1] for (body,) in rows if f'"{key} ' in body)


@pytest.mark.parametrize(
    ("how", "options", "hooks"),
    [
        ("fail", {}, ["errback", "on_failure"]),
        (0, {}, ["on_success"]),
        # These three end in the worker's main process.
        ("die", {}, ["errback"]),
        (60, {"time_limit": 0.3}, ["errback"]),
        (0, {"expires": -1}, ["task_revoked"]),
    ],
)
def test_calls_from_errbacks_hooks_and_signal_receivers_are_unique(
    shared_site, app, key, how, options, hooks
):
    result = app.tasks["alerting"].apply_async((key, how), link_error=app.tasks["errback"].s(), **options)
    wait_until(lambda: result.ready() and set(alerts(shared_site, key)) >= set(hooks))
    found = alerts(shared_site, key)
    assert found == sorted(set(found))


def test_a_receiver_of_the_next_steps_publish_makes_unique_calls(shared_site, app, key):
    (app.tasks["plain"].si() | app.tasks["alerting"].si(key)).delay().get(timeout=60)
    assert alerts(shared_site, key).count("after_task_publish") == 1


def test_a_callback_and_an_errback_that_are_sent_are_never_left_out(shared_site, app, key):
    unique, plain = app.tasks["unique"], app.tasks["plain"]
    unique.apply_async([key], countdown=3600)
    plain.apply_async(link=unique.si(key, "callback"))
    plain.apply_async((None, None, "fail"), link_error=unique.si(key, "errback"))
    plain.apply_async((None, None, "die"), link_error=unique.si(key, "errback of a lost task"))
    wait_until(lambda: len(runs(shared_site, key=key)) == 3)


@pytest.mark.parametrize("supply", [list, iter])
@pytest.mark.parametrize("backend", ["ours", pytest.param("redis", marks=pytest.mark.faults)])
def test_the_repeats_in_a_group_have_the_first_calls_result(request, shared_site, app, key, supply, backend):
    site = shared_site
    if backend == "redis":
        site = request.getfixturevalue("site")
        site.settings["result_backend"] = request.getfixturevalue("redis_url")
        site.worker(MODULE)
        app = site.app(MODULE)
    unique = app.tasks["unique"]
    members = [unique.s(key, number).set(countdown=0.3) for number in range(3)]
    result = group(supply([*members, app.tasks["plain"].s(None, "plain")]), app=app).delay()
    ended = []
    result.then(lambda *_: ended.append(True))
    assert [one.duplicate for one in result.results] == [False, True, True, False]
    result.save()
    assert result.get(timeout=60) == app.GroupResult.restore(result.id).get(timeout=60) == [0, 0, 0, "plain"]
    assert (len(runs(site, key=key)), ended) == (1, [True])


def test_a_group_debounces_and_takes_explicit_keys(app, key):
    settling, keyed = app.tasks["impatient"], app.tasks["plain"].s(None, "keyed").set(unique_key=key)
    result = group([*(settling.s(key, number) for number in range(3)), keyed.clone(), keyed.clone()]).delay()
    assert [one.duplicate for one in result.results] == [False, True, True, False, True]
    assert result.get(timeout=60) == [2, 2, 2, "keyed", "keyed"]


def test_each_member_of_a_frozen_group_gets_its_own_task(app, key):
    members = group([app.tasks["unique"].s(key, number) for number in range(2)])
    result = members.freeze()
    members.delay()
    assert result.get(timeout=60) == [0, 1]


def test_a_group_with_unique_members_is_enqueued_whole_or_not_at_all(site):
    app = site.app(MODULE)
    unique, plain = app.tasks["unique"], app.tasks["plain"]
    with pytest.raises(EncodeError):
        group(unique.s(1), plain.s(object())).delay()
    with psycopg.connect(libpq_url(site.url)) as connection:
        for end, messages in [(connection.rollback, 0), (connection.commit, 3)]:
            with publish_on(connection):
                result = group(unique.s(2), plain.s(), unique.s(1), unique.s(2)).delay()
            end()
            assert [one.duplicate for one in result.results] == [False, False, False, True]
            assert site.count("message") == messages


def test_groups_that_race_with_their_keys_in_opposite_order_enqueue_each_once(site):
    unique = site.app(MODULE).tasks["unique"]
    unique.delay("installs the schema")
    with ThreadPoolExecutor() as threads:
        one, other = threads.map(
            lambda keys: group([unique.s(key) for key in keys]).delay(), [range(100), range(99, -1, -1)]
        )
    assert [member.id for member in one.results] == [member.id for member in reversed(other.results)]
    assert site.count("message") == 101


@pytest.mark.parametrize("name", ["poll", "poll_kept", "poll_started"])
def test_a_task_sends_its_own_next_run_which_starts_after_it_has_ended(shared_site, app, key, name):
    app.tasks[name].delay(key)
    wait_until(lambda: runs(shared_site, key=key) and not shared_site.count("message WHERE task = %s", name))
    assert [run.label for run in runs(shared_site, key=key)] == [0, 1, 2]
    assert most_at_once(runs(shared_site, key=key)) == 1
