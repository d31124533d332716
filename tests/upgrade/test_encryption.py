"""The last release knows nothing of encryption. It must never run a handler without its values."""

import pytest

from tests.support import wait_until
from tests.system.encryption.tasks import NEW_KEY, keys
from tests.upgrade import workload
from tests.upgrade.tasks import TOKEN

pytestmark = pytest.mark.upgrade


def test_an_old_worker_runs_nothing_that_is_encrypted_and_loses_none_of_it(both):
    both.new.settings.update(keys(NEW_KEY))
    both.new.start_worker("new")
    old = both.old.start_worker("old")
    ids = both.new.call(workload.send_secrets, "new", "old")
    wait_until(lambda: both.count("dead_letter WHERE reason = 'undecodable'") == len(ids), 60)
    both.wait_for_tasks(0)
    assert both.runs() == {"first": ["new"], "member True": ["new"]}
    assert "ContentDisallowed" in str(both.new.call(workload.outcomes, ids[:1]))
    assert TOKEN not in old.log

    old.kill()
    both.new.start_worker("old")
    both.new.call(workload.commands, "dead redrive --all --detached")
    used = [f"{word} True" for word in ("own", "packed", "mapped", "step", "body")]
    both.wait_for_runs(used)
    assert both.runs().keys() == {"first", "member True", "undecodable", *used}


@pytest.mark.parametrize("backend", ["workhorse", "redis"])
def test_an_old_worker_fails_a_chord_that_has_an_encrypted_part(both, backend, request):
    if backend == "redis":
        for side in (both.old, both.new):
            side.settings["result_backend"] = request.getfixturevalue("redis_url")
    both.new.start_worker("new", **keys(NEW_KEY))
    both.old.start_worker("old")
    body_id = both.old.call(workload.send_chord_with_secret_result, "new", "old")
    both.wait_for_runs(["member True", "gated"])
    both.wait_for_tasks(1)
    both.open_gate("gated")

    assert "ChordError" in both.new.call(workload.outcomes, [body_id])[body_id]
    both.wait_for_tasks(0)
    assert both.runs().keys() == {"member True", "gated"}


def test_an_old_worker_on_redis_runs_nothing_that_is_encrypted(both, redis_url):
    for side in (both.old, both.new):
        side.settings.update(broker_url=redis_url, result_backend=redis_url)
    both.new.settings.update(keys(NEW_KEY))
    old = both.old.start_worker("old")
    ids = both.new.call(workload.send_secrets, "old", "old")
    old.wait_for_log("ContentDisallowed", len(ids))
    assert both.runs() == {}


def test_an_old_producer_still_works_and_its_secrets_are_counted_and_encrypted(both):
    both.new.settings.update(keys(NEW_KEY))
    both.new.call(workload.commands, "migrate")
    ids = both.old.call(workload.send_secrets, "celery", "celery")

    def stored():
        return str(
            both.query(
                "SELECT envelope, body FROM workhorse.message UNION ALL SELECT '', body FROM workhorse.chord"
            )
        )

    assert TOKEN in stored()
    listed = both.new.call(workload.commands, "keys list", "keys rotate")["keys list"]
    assert "not encrypted in 6 messages, 1 stored chord" in listed
    assert TOKEN not in stored()

    both.new.start_worker()
    both.new.call(workload.outcomes, ids)
    assert {f"{word} True" for word in ("own", "packed", "mapped", "step", "body")} <= both.runs().keys()
