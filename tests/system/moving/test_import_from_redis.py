import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from kombu import Exchange, Queue

from celery_workhorse.operations.importing.redis_source import RedisSource
from tests.support import wait_until
from tests.support.operating import Console
from tests.system.moving.tasks import MODULE, runs

OPTIONS = {
    "sep": ":",
    "priority_steps": list(range(10)),
    "global_keyprefix": "sh[o]p:",
    "unacked_key": "held",
}


@pytest.fixture
def client(redis_url):
    with redis.Redis.from_url(redis_url) as client:
        yield client


def contents(client):
    return {key: client.dump(key) for key in client.scan_iter()}


def test_the_old_transport_options_are_needed_and_then_every_priority_list_moves(from_redis, client):
    move = from_redis
    mark = move.old_app(broker_transport_options=OPTIONS).tasks["mark"]
    for queue in ("celery", "shard:1"):
        for priority in range(10):
            mark.apply_async(["x"], queue=queue, priority=priority)
    client.rpush("sh[o]p:basket", "apples", "pears")
    before = contents(client)

    console = Console(move.site.app())
    assert "global_keyprefix" in console("queues", "import", move.url, code=2)
    prefix_only = json.dumps({"global_keyprefix": OPTIONS["global_keyprefix"]})
    assert "sep" in console("queues", "import", move.url, "--transport-options", prefix_only, code=2)
    assert move.run("--dry-run", broker_transport_options=OPTIONS)["moved"] == 20
    assert contents(client) == before

    assert move.run("shard:1", "--transport-options", json.dumps(OPTIONS))["moved"] == 10
    assert move.run(broker_transport_options=OPTIONS)["moved"] == 10
    assert move.site.query("SELECT queue, priority FROM workhorse.message ORDER BY 1, 2") == [
        (queue, priority) for queue in ("celery", "shard:1") for priority in range(10)
    ]
    assert [key for key in client.scan_iter() if b"_kombu" not in key] == [b"sh[o]p:basket"]


def test_entries_that_are_not_kombus_stay_byte_for_byte(from_redis, client):
    mark = from_redis.old_app().tasks["mark"]
    entries = [b"\xff\xfe", b"[]", b"[" * 100_000, b'{"properties": {}, "body": 7}']
    client.lpush("celery", *entries)
    client.hset("unacked", "tag", "{")
    sent = mark.delay("x")
    done = from_redis.run(code=1)
    assert (from_redis.ids(), done["left"]) == ([sent.id], 5)
    assert (client.lrange("celery", 0, -1), client.hlen("unacked")) == (entries[::-1], 1)


def test_a_queue_whose_declaration_is_lost_is_found_by_its_tasks(from_redis, client):
    mark = from_redis.old_app().tasks["mark"]
    sent = [mark.apply_async(["x"], queue="mail", priority=priority).id for priority in (0, 6, 9)]
    client.delete(*client.keys("_kombu*"))
    client.rename("mail\x06\x169", "mail-9")
    done = from_redis.run(code=1)
    assert (from_redis.ids(), done["reasons"][0]["queue"]) == (sent[:2], "mail-9")


def test_unacknowledged_messages_move_only_once_their_worker_is_gone(from_redis, client):
    move, site = from_redis, from_redis.site
    mail = Queue("mail", Exchange("topics", "topic"), routing_key="mail.#")
    site.settings["task_queues"] = [Queue("celery"), mail]
    move.old_settings["broker_transport_options"] = {"unacked_key": "held"}
    site.settings["broker_transport_options"] = {"unacked_key": "held", "priority_order": "low_first"}
    tasks = move.old_app().tasks
    worker = move.old_worker("--pool=threads", "--concurrency=1", "--prefetch-multiplier=1")
    later = [
        tasks["mark"].apply_async(["later"], countdown=3600, priority=6).id,
        tasks["mark"].apply_async(["later"], countdown=3600, queue="mail", routing_key="mail.eu").id,
    ]
    wait_until(lambda: client.hlen("held") == 2)
    running = tasks["hold"].delay("running").id
    wait_until(lambda: runs(site))
    waiting = tasks["mark"].delay("waiting").id

    done = move.run(code=1)
    assert (move.ids(), done["left"], client.hlen("held")) == ([waiting], 3, 3)
    assert "Stop the old workers" in done["reasons"][0]["reason"]

    worker.kill()
    assert move.run("--workers-stopped", "--dry-run")["moved"] == client.hlen("held") == 3
    assert move.run("--workers-stopped", "mail")["moved"] == 1
    assert move.run("--workers-stopped")["moved"] == 2
    assert site.query(
        "SELECT task_id, queue, priority, due_at IS NOT NULL FROM workhorse.message WHERE id > 1 ORDER BY id"
    ) == [(later[1], "mail", 0, True), (running, "celery", 0, False), (later[0], "celery", 6, True)]
    assert not client.exists("held", "unacked_index")


def test_what_a_worker_holds_is_left_though_redis_has_dropped_its_connections(from_redis, client):
    move, site = from_redis, from_redis.site
    tasks = move.old_app().tasks
    tasks["hold"].delay("running")
    for number in range(4):
        tasks["mark"].delay(f"held{number}")
    move.old_worker("--pool=solo")
    wait_until(lambda: runs(site))
    # As after the visibility timeout, when Redis offers a task again that its worker still has.
    offered_again = json.loads(client.rpop("celery"))
    offered_again["headers"]["redelivered"] = True
    client.rpush("celery", json.dumps(offered_again))
    held = client.hlen("unacked") + 1
    # As Redis's setting `timeout` does to a worker that is too busy to ask for more.
    client.client_kill_filter(_type="normal", skipme=True)

    done = move.run(code=1)
    assert (held, done["left"], done["moved"]) == (2, 2, 3)
    assert "--workers-stopped" in done["reasons"][0]["reason"]


def test_the_old_brokers_password_is_never_shown(from_redis, client):
    sent = from_redis.old_app().tasks["mark"].apply_async(["x"], countdown=3600)
    client.hset("unacked", "tag", json.dumps([json.loads(client.rpop("celery")), "", "celery"]))
    client.execute_command("ACL", "SETUSER", "mover", "on", ">hunter2", "~*", "+@all")
    from_redis.url = from_redis.url.replace("//", "//mover:hunter2@")
    assert "--workers-stopped" in from_redis.run(code=1)["reasons"][0]["reason"]
    done = from_redis.run("--workers-stopped")
    assert from_redis.ids() == [sent.id]
    assert "hunter2" not in f"{done} {from_redis.site.query('SELECT * FROM workhorse.audit')}"

    wrong = from_redis.url.replace("hunter2", "hunter3")
    printed = Console(from_redis.site.app())("queues", "import", wrong, code=3)
    assert ("invalid username-password" in printed, "hunter3" in printed) == (True, False)


def test_a_batch_that_was_committed_and_not_removed_is_not_enqueued_again(from_redis, client, monkeypatch):
    mark = from_redis.old_app().tasks["mark"]
    mark.delay("x")
    with monkeypatch.context() as patch:
        patch.setattr(RedisSource, "remove", lambda _: client.execute_command("NO-SUCH-COMMAND"))
        assert "Nothing is lost" in Console(from_redis.site.app())("queues", "import", from_redis.url, code=3)
    # As if it had run.
    assert from_redis.site.query("DELETE FROM workhorse.message RETURNING task") == [("mark",)]
    second = mark.delay("y")
    done = from_redis.run()
    assert (done["moved"], done["moved_earlier"], from_redis.ids()) == (1, 1, [second.id])


def test_a_large_import_tells_its_progress_in_a_log(from_redis, client):
    from_redis.old_app().tasks["mark"].delay("x")
    client.lpush("celery", *[client.lindex("celery", 0)] * 1199)
    printed = Console(from_redis.site.app())("queues", "import", from_redis.url)
    assert printed.startswith("Importing: 1,000 of 1,200\nImporting: 1,200 of 1,200\n")
    assert len(from_redis.ids()) == 1200


def test_a_redis_that_is_out_of_memory_can_still_be_emptied(from_redis, client):
    sent = from_redis.old_app().tasks["mark"].delay("x")
    client.lpush("celery", "junk")
    client.config_set("maxmemory", 1)
    from_redis.run(code=1)
    assert (from_redis.ids(), client.lrange("celery", 0, -1)) == ([sent.id], [b"junk"])


@pytest.mark.faults
def test_two_imports_beside_a_live_old_worker_run_each_task_once(from_redis):
    move, site = from_redis, from_redis.site
    labels = [f"n{number}" for number in range(6000)]
    mark = move.old_app().tasks["mark"]
    for label in labels:
        mark.delay(label)
    site.worker(MODULE, "--loglevel=WARNING")
    move.old_worker("--pool=solo", "--loglevel=WARNING")
    with ThreadPoolExecutor() as pool:
        command = (MODULE, "workhorse", "queues", "import", move.url, "--json")
        reports = [json.loads(done.stdout) for done in pool.map(lambda _: site.celery(*command), range(2))]
    assert 0 < sum(report["moved"] for report in reports) < len(labels)
    wait_until(lambda: len(set(runs(site))) == len(labels), 120)
    wait_until(lambda: not site.count("message WHERE task IS NOT NULL"))
    assert sorted(runs(site)) == sorted(labels)
