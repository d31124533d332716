"""``runnable``: how many tasks would run now if workers were unlimited."""

import random
import uuid

import pytest

from celery_workhorse.dashboard import create_app
from celery_workhorse.db import claims, leases, limits, publishing, routing
from celery_workhorse.db.database import Database
from tests.dashboard.serving import samples_of
from tests.support import wait_until
from tests.support.operating import copy_messages, pretend_worker, url_only
from tests.system.flow import tasks as flow

_TENANT, _ALL, _OTHER, _GONE = (letter * limits.ID_LENGTH for letter in "abcd")


def runnable(site, queue="celery"):
    return site.query("SELECT runnable FROM workhorse.queues_view WHERE queue = %s", queue)[0][0]


def change(site, results, assignments):
    ids = [result.id for result in results]
    site.query(f"UPDATE workhorse.message SET {assignments} WHERE task_id = ANY (%s)", ids)


def test_with_no_worker_it_counts_what_is_due_and_what_a_dead_worker_has_left(site):
    app, console = site.app(), url_only(site)
    results = [app.send_task("job", countdown=3600) for _ in range(4)]
    assert runnable(site) == 0
    change(site, results[:1], "due_at = now()")
    app.send_task("job")
    assert runnable(site) == 2
    change(site, results[1:2], "due_at = NULL, consumer = gen_random_uuid()")
    change(site, results[2:3], "due_at = 'infinity', blocked_on = 'worker_lost'")
    assert runnable(site) == 4

    metrics = samples_of(create_app(site.url, password=None).test_client().get("/metrics").text)
    assert metrics["workhorse_runnable", frozenset({("queue", "celery")})] == 4
    assert console.json("queues", "list")["queues"][0]["runnable"] == 4

    console("queues", "pause", "celery")
    assert runnable(site) == 2


def test_a_missing_version_counts_once_a_worker_has_it_and_asks_for_one_worker_if_there_is_none(site):
    app = site.app()
    results = [app.send_task("job") for _ in range(5)]
    change(site, results, "due_at = 'infinity', blocked_on = 'needs version', blocked_value = '{job,2}'")
    pretend_worker(site, "dead", ["celery"], {"job": [1, 2]}, seconds=-1)
    pretend_worker(site, "elsewhere", ["other"], {"job": [1, 2]})
    assert runnable(site) == 1
    url_only(site)("queues", "pause", "celery")
    assert runnable(site) == 0
    url_only(site)("queues", "resume", "celery")
    pretend_worker(site, "old", ["celery"], {"job": [1]})
    assert runnable(site) == 0
    pretend_worker(site, "new", ["celery"], {"job": [1, 2]})
    assert runnable(site) == 5

    site.query("INSERT INTO workhorse.task_limit VALUES (%s, 'all', 2, NULL)", _ALL)
    change(site, results[:4], f"limit_keys = '{_ALL}'")
    assert runnable(site) == 3


def test_a_limit_holds_tasks_back_also_after_its_last_worker_has_gone(site):
    app = site.app(flow.MODULE)
    worker = site.worker(flow.MODULE, "--pool=solo")
    app.tasks["three"].delay("a", how="gate:first")
    wait_until(lambda: flow.runs(site))
    for key in "aaaaab":
        app.tasks["three"].delay(key)
    assert runnable(site) == 3 + 1
    flow.open_gate(site, "first")
    for _ in range(5):
        app.tasks["hourly"].delay("a")
    wait_until(lambda: site.count("attempt") == 7 + 2)
    assert worker.stop() == 0
    assert (site.count("message WHERE task IS NOT NULL"), runnable(site)) == (3, 0)
    # An hour later, nobody has swept the slots.
    site.query("UPDATE workhorse.limit_slot SET free_at = free_at - interval '2 hours'")
    assert runnable(site) == 2


@pytest.mark.parametrize("seed", range(8))
def test_it_is_what_an_unlimited_worker_then_holds(site, seed):
    database, chance, holder = Database.at(site.url), random.Random(seed), str(uuid.uuid4())
    routing.declare_queue(database, "celery", None, None)
    leases.register(database, holder, "worker", ["celery"], {}, 3600, ())
    slots = {
        _TENANT: chance.choice([1, 3]),
        _ALL: chance.choice([2, 12, 1000]),
        _OTHER: chance.choice([1, 4]),
    }
    limits.declare(
        database, holder, [limits.Limit(one, one, n, None) for one, n in slots.items()], 0, wake=False
    )

    def keys():
        tenant, other = f"{_TENANT}{chance.randrange(8)}", f"{_OTHER}{chance.randrange(2)}"
        return chance.choice([f"{tenant} {_ALL}", f"{tenant} {_ALL}", _ALL, other, f"{other} {_GONE}", _GONE])

    for _ in range(3):
        messages = [
            publishing.Outgoing("", "celery", 0, None, "t", str(uuid.uuid4()), None, "{}", b"", keys())
            for _ in range(40)
        ]
        publishing.publish_many(database, messages, wake=None)
        # Some have only just come due, which no worker has seen yet.
        site.query(
            "UPDATE workhorse.message SET due_at = now(), blocked_on = NULL, blocked_value = '{}' "
            "WHERE consumer IS NULL AND id % 3 = 0"
        )
        foretold = runnable(site)
        while database.run("SELECT has_limited OR must_sweep FROM workhorse.peek('{celery}', NULL)")[0][0]:
            claims.claim_limited(database, claims.limited(holder, "celery", 200))
        assert 0 < foretold == site.count("message WHERE consumer IS NOT NULL") == runnable(site)
        assert site.count("message WHERE consumer IS NULL")
        site.query("DELETE FROM workhorse.message WHERE consumer IS NOT NULL AND id % 2 = 0")


@pytest.mark.parametrize(
    ("assignments", "expected"),
    [
        ("due_at = NULL", 10_000),
        ("due_at = now()", 10_000),
        (f"due_at = now(), limit_keys = '{_TENANT}' || id % 50", 100),
        (f"due_at = NULL, limit_keys = '{_TENANT}' || id % 50", 100),
        ("due_at = 'infinity', blocked_on = 'needs task', blocked_value = '{job}'", 1),
    ],
    ids=["ready", "due", "due with limits", "limited", "needing"],
)
def test_a_large_backlog_is_counted_without_reading_its_rows(site, assignments, expected):
    site.app().send_task("job")
    copy_messages(site, 9_999)
    site.query("INSERT INTO workhorse.task_limit VALUES (%s, 'tenant', 2, NULL)", _TENANT)
    site.query(f"UPDATE workhorse.message SET {assignments}")
    site.query("VACUUM ANALYZE workhorse.message")
    assert runnable(site) == expected
    ((pages,),) = site.query("SELECT relpages FROM pg_class WHERE oid = 'workhorse.message'::regclass")
    (((plan,),),) = site.query("EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT * FROM workhorse.queues_view")
    assert plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"] < pages / 3


def test_many_keys_cost_no_more_each_on_stale_statistics(site):
    site.app().send_task("job")
    site.query("INSERT INTO workhorse.task_limit VALUES (%s, 'tenant', 2, NULL)", _TENANT)
    site.query("VACUUM ANALYZE")
    copy_messages(site, 2999)
    site.query(f"UPDATE workhorse.message SET due_at = NULL, limit_keys = '{_TENANT}' || id")
    site.query("INSERT INTO workhorse.limit_use SELECT limit_keys, 2 FROM workhorse.message")
    site.query(
        "INSERT INTO workhorse.limit_slot (message_id, free_at, key) "
        "SELECT id, now(), limit_keys FROM workhorse.message WHERE id % 2 = 0"
    )
    assert runnable(site) == 1500

    def rows_of(node):
        own = sum(
            count for name, count in node.items() if name == "Actual Rows" or name.startswith("Rows Removed")
        )
        return own * node["Actual Loops"] + sum(map(rows_of, node.get("Plans", ())))

    (((plan,),),) = site.query("EXPLAIN (ANALYZE, FORMAT JSON) SELECT * FROM workhorse.queues_view")
    assert rows_of(plan["Plan"]) < 100 * 3000
