"""What ``queues import`` does from either broker."""

import signal
from datetime import datetime, timedelta, timezone

import pytest
from celery import chain, chord, group
from kombu import Exchange, Queue

from celery_workhorse.encryption.keyring import new_key
from tests.support import free_port, wait_until
from tests.support.operating import Console
from tests.system.moving.tasks import MODULE, runs

CANARY = "canary-in-a-payload"


def publish(app, body, queue="celery", **options):
    with app.producer_or_acquire() as producer:
        producer.publish(body, routing_key=queue, declare=[app.amqp.queues[queue]], **options)


def test_tasks_keep_their_ids_priorities_etas_and_canvases(move):
    site, is_redis = move.site, move.url.startswith("redis")
    site.settings.update(
        accept_content=["json", "pickle", "msgpack"],
        task_queue_max_priority=9,
        workhorse_encryption_keys=[new_key()],
        broker_transport_options={"priority_order": "low_first" if is_redis else "high_first"},
    )
    old = move.old_app(result_backend="cache+memory://")
    mark, add, total = (old.tasks[name] for name in ("mark", "add", "total"))
    for priority in (3, 9, 0, 6):
        for copy in "ab":
            mark.apply_async([f"p{priority}{copy}"], priority=priority)
    next_month = datetime.now(timezone.utc) + timedelta(days=30)
    later = mark.apply_async(["later"], eta=next_month, queue="mail")
    protocol_1 = {"task_protocol": 1, "workhorse_encryption_keys": None}
    expected = {
        add.apply_async([1, 2], compression="gzip").id: 3,
        add.apply_async([1, 3], serializer="pickle").id: 4,
        add.apply_async([b"\xff", b"\x00"], serializer="msgpack").id: b"\xff\x00",
        move.old_app(**protocol_1).tasks["add"].delay("é", "\0").id: "é\0",
        move.old_app(**protocol_1, task_serializer="pickle").tasks["add"].delay(3, 3).id: 6,
        chain(add.s(1, 1), add.s(5)).delay().id: 7,
        old.tasks["secret"].delay("1234").id: "4321",
        old.tasks["again"].delay("retried").id: "retried",
    }
    (add.s(1, 1) | group(add.s(1), add.s(2) | add.s(3)) | total.s().set(task_id="body")).delay()
    expected["body"] = 10

    preview = move.run("celery", "mail", "--dry-run")
    assert (preview["moved"], move.ids(), site.count("audit")) == (18, [], 0)
    done = move.run("celery", "mail")
    assert done["queues"] == [
        {"queue": "celery", "moved": 17, "left": 0},
        {"queue": "mail", "moved": 1, "left": 0},
    ]
    assert done["warnings"] == []
    assert site.query("SELECT task_id, due_at FROM workhorse.message WHERE queue = 'mail'") == [
        (later.id, next_month)
    ]
    audited = site.query("SELECT subject, detail FROM workhorse.audit WHERE action = 'import'")
    assert {subject for subject, _ in audited} == {done["source"]}
    assert sum(count for _, detail in audited for count in detail["queues"].values()) == 18
    assert (move.run("celery", "mail")["moved"], site.count("import_receipt")) == (0, 0)

    site.worker(MODULE, "--pool=solo")
    new = site.app(MODULE)
    assert {id: new.AsyncResult(id).get(timeout=30) for id in expected} == expected
    wait_until(lambda: site.count("message WHERE task IS NOT NULL") == 1)
    order = [f"p{priority}{copy}" for priority in sorted((0, 3, 6, 9), reverse=not is_redis) for copy in "ab"]
    assert [label for label in runs(site) if label.startswith("p")] == order


def test_it_warns_when_priorities_would_run_in_the_opposite_order(move):
    move.old_app().tasks["mark"].apply_async(["urgent"], priority=3)
    is_redis = move.url.startswith("redis")
    done = move.run("celery", broker_transport_options={} if is_redis else {"priority_order": "low_first"})
    (warning,) = done["warnings"]
    assert f'priority_order to "{"low_first" if is_redis else "high_first"}"' in warning


def test_what_cannot_be_read_stays_at_the_source_and_is_reported_without_its_content(move):
    old = move.old_app()
    mark = old.tasks["mark"]
    as_json = {"content_type": "application/json", "content_encoding": "utf-8"}
    good = [mark.delay("first").id]
    publish(old, {"event": CANARY})
    publish(old, f'[["{CANARY}"', headers={"task": "mark", "id": "cut"}, **as_json)
    publish(old, [[CANARY], {}, {}], headers={"task": "ma\0rk", "id": "nul"})
    publish(old, [[CANARY], {}, {"chain": 5}], headers={"task": "mark", "id": "chain"})
    publish(old, {"task": "mark", "id": "pickled", "args": [CANARY]}, serializer="pickle")
    good += [mark.apply_async(["twin"], task_id="twin").id for _ in range(2)]

    console = Console(move.site.app(MODULE))
    printed = console("queues", "import", move.url, "celery", code=1)
    assert "Moved 3 tasks" in printed
    assert "Left 5 messages there" in printed
    assert "1 in celery (cut): It cannot be decoded as application/json" in printed
    assert "1 in celery (nul): PostgreSQL cannot hold" in printed
    assert CANARY not in printed
    assert move.ids() == good

    again = move.run("celery", code=1)
    assert (again["moved"], again["left"]) == (0, 5)
    with old.connection_for_write() as connection:
        left = [connection.default_channel.basic_get("celery", no_ack=True) for _ in range(6)]
    assert [message and (message.headers or {}).get("id") for message in left] == [
        *(None, "cut", "nul", "chain", None, None)
    ]


def test_only_the_named_queues_move_and_a_wrong_name_moves_nothing(move):
    mail = Queue("mail", Exchange("celery"), routing_key="letters")
    move.site.settings["task_queues"] = [Queue("celery"), mail]
    mark = move.old_app().tasks["mark"]
    plain, letter = (
        mark.delay("plain"),
        mark.apply_async(["letter"], queue="mail"),
    )
    assert "no queue 'mial'" in Console(move.site.app())(
        "queues", "import", move.url, "celery", "mial", code=4
    )
    move.run("mail")
    assert move.ids() == [letter.id]
    move.run()
    assert move.ids() == [letter.id, plain.id]


@pytest.mark.faults
def test_a_revoked_task_that_is_due_can_be_cancelled_while_its_queue_is_paused(from_redis):
    site, mark = from_redis.site, from_redis.old_app().tasks["mark"]
    revoked, kept = mark.delay("revoked"), mark.delay("kept")
    site.worker(MODULE, "--pool=solo")
    new = site.app(MODULE)
    console = Console(new)
    console("queues", "pause", "celery")
    from_redis.run()
    console("tasks", "cancel", revoked.id)
    console("queues", "resume", "celery")
    new.AsyncResult(kept.id).get(timeout=30)
    wait_until(lambda: new.AsyncResult(revoked.id).state == "REVOKED")
    assert runs(site) == ["kept"]


@pytest.mark.faults
def test_a_chord_moves_only_to_the_backend_that_counts_it(move, redis_url):
    site = move.site

    def send(backend, body_id):
        add, total = (move.old_app(result_backend=backend).tasks[name] for name in ("add", "total"))
        return chord([add.s(1, 1), add.s(1, 2) | add.s(3)], total.s().set(task_id=body_id)).delay()

    send(redis_url.replace("/0", "/1"), "on-redis")
    send(site.url, "here")
    done = move.run("celery", code=1)
    assert (done["moved"], done["left"]) == (2, 2)
    assert "part of a chord" in done["reasons"][0]["reason"]
    worker = site.worker(MODULE, "--pool=solo")
    assert site.app().AsyncResult("here").get(timeout=30) == 8
    worker.stop()

    site.settings["result_backend"] = redis_url.replace("/0", "/1")
    assert move.run("celery")["moved"] == 2
    site.worker(MODULE, "--pool=solo")
    assert site.app().AsyncResult("on-redis").get(timeout=30) == 8


@pytest.mark.faults
def test_killed_at_any_step_it_loses_and_doubles_nothing_though_workers_run_what_was_moved(move):
    site = move.site
    site.settings["workhorse_history"] = "off"
    source = "redis_source:RedisSource" if move.url.startswith("redis") else "rabbitmq_source:RabbitMQSource"
    source = f"operations.importing.{source}"
    # RabbitMQ's batches start small, and its first holds only the message that is no task.
    with_tasks = 1 if move.url.startswith("redis") else 3
    points = [
        (source, "take", "after", 1),
        (source, "put_back", "after", 1),
        ("operations.importing.sql", "add_receipts", "after", 1),
        (source, "remove", "before", with_tasks),
        (source, "remove", "before", with_tasks),
        (source, "remove", "after", with_tasks + 1),
        (source, "remove", "before", with_tasks),
        ("operations.importing.sql", "delete_receipts", "before", 1),
    ]
    old = move.old_app()
    publish(old, {"not": "a task"})
    labels = [f"n{number}" for number in range(2500)]
    for label in labels:
        old.tasks["mark"].delay(label)
    site.worker(MODULE, "--loglevel=WARNING")
    for point in points:
        killed = site.celery(MODULE, "workhorse", "queues", "import", move.url, test_kill_at=point)
        assert killed.returncode == -signal.SIGKILL, (point, killed.stdout, killed.stderr)
        wait_until(lambda: not site.count("message WHERE task IS NOT NULL"), 90, what="the workers")
    assert move.run(code=1)["left"] == 1
    wait_until(lambda: not site.count("message WHERE task IS NOT NULL"), 90, what="the workers")
    assert sorted(runs(site)) == sorted(labels)


@pytest.mark.parametrize(
    ("url", "code", "text"),
    [
        ("redis://:hunter2@127.0.0.1:{port}/0", 3, "The old broker at redis://127.0.0.1:"),
        ("amqp://guest:hunter2@127.0.0.1:{port}//", 3, "The old broker at amqp://127.0.0.1:"),
        ("redis://127.0.0.1:{port}/0?password=hunter2", 2, "its options"),
        ("amqp://127.0.0.1:{port}/hunter2@127.0.0.1:{port}//", 2, "Percent-encode"),
        ("redis://:hunter2#@127.0.0.1:{port}/0", 2, "Percent-encode"),
        ("redis://:hunter2@127.0.0.1:{port}/first", 2, "database number"),
        ("sentinel://:hunter2@127.0.0.1:{port}/0", 2, "master_name"),
        ("memory://:hunter2@", 2, "Give the old broker's URL"),
        ("hunter2", 2, "Give the old broker's URL"),
    ],
)
def test_a_url_that_does_not_work_is_refused_without_its_password(site, url, code, text):
    console = Console(site.app())
    console("migrate")
    printed = console("queues", "import", url.format(port=free_port()), code=code)
    assert text in printed
    assert "hunter2" not in printed
