import threading
from datetime import datetime, timedelta, timezone

import pytest
from celery import group
from celery.exceptions import TaskRevokedError
from kombu import Exchange, Queue
from kombu.common import Broadcast

from tests.support import wait_until
from tests.system.broker.tasks import MODULE, open_gate, runs

SERIALIZERS = ["json", "pickle", "msgpack", "yaml"]


@pytest.fixture(scope="module")
def worker(shared_site):
    return shared_site.worker(MODULE, "--task-events", "--with-mingle", accept_content=SERIALIZERS)


@pytest.fixture
def app(shared_site, worker):
    return shared_site.app(MODULE)


@pytest.mark.parametrize("serializer", SERIALIZERS)
@pytest.mark.parametrize("compression", [None, "gzip", "bzip2", "lzma"])
def test_every_serializer_and_compression_arrives_whole(app, serializer, compression):
    value = {"text": "nul \0 é 😀 '; --", "numbers": [1, 2.5]}
    result = app.tasks["echo"].apply_async([value], serializer=serializer, compression=compression)
    assert result.get(timeout=20) == value


def test_an_unknown_option_that_is_not_json_is_dropped_as_on_rabbitmq(app):
    assert app.tasks["add"].apply_async([1, 2], stray=object()).get(timeout=20) == 3


def test_the_first_message_protocol_runs_and_waits_in_the_table(shared_site, worker):
    add = shared_site.app(MODULE, task_protocol=1).tasks["add"]
    later = add.apply_async([1, 2], countdown=3600)
    assert add.delay(1, 2).get(timeout=20) == 3
    assert shared_site.count("message WHERE task_id = %s AND due_at IS NOT NULL", later.id) == 1


def test_a_countdown_waits_in_the_table_and_then_runs(shared_site, app, worker):
    tomorrow = app.tasks["echo"].apply_async(countdown=86400)
    eta = datetime.now(timezone.utc) + timedelta(seconds=0.5)
    soon = app.tasks["echo"].apply_async(["soon"], eta=eta)

    assert soon.get(timeout=20) == "soon"
    assert soon.date_done >= eta
    assert app.control.inspect([worker.hostname], timeout=10).scheduled() == {worker.hostname: []}
    assert shared_site.count("message WHERE task_id = %s AND consumer IS NULL", tomorrow.id) == 1


def test_a_task_that_expires_before_its_eta_is_revoked_then(app):
    with pytest.raises(TaskRevokedError, match="expired"):
        app.tasks["echo"].apply_async(countdown=3600, expires=0.2).get(timeout=20)


def test_a_rate_limit_spaces_the_tasks(app):
    starts = sorted(group(app.tasks["limited"].s() for _ in range(6)).delay().get(timeout=20))
    assert starts[-1] - starts[0] > 0.3


def test_terminate_ends_a_running_task(shared_site, app):
    result = app.tasks["gated"].delay("terminated")
    wait_until(lambda: runs(shared_site, "terminated"))
    result.revoke(terminate=True)
    with pytest.raises(TaskRevokedError):
        result.get(timeout=20)
    assert shared_site.count("dead_letter WHERE task_id = %s", result.id) == 0


def test_events_reach_a_receiver(app):
    seen, listening = [], threading.Event()
    with app.connection_for_read() as connection:
        receiver = app.events.Receiver(connection, handlers={"*": seen.append})
        receiver.on_consume_ready = lambda *_, **__: listening.set()
        thread = threading.Thread(target=receiver.capture)
        thread.start()
        try:
            assert listening.wait(20)
            result = app.tasks["add"].delay(1, 1)

            def types():
                return [event["type"] for event in seen if event.get("uuid") == result.id]

            wait_until(lambda: len(types()) == 3)
        finally:
            receiver.should_stop = True
            thread.join()
    assert types() == ["task-received", "task-started", "task-succeeded"]


def test_the_command_line_inspects_and_controls(shared_site, app, worker):
    def celery(*arguments):
        return shared_site.celery(
            MODULE, *arguments, "--timeout=20", f"--destination={worker.hostname}"
        ).stdout

    assert "pong" in celery("inspect", "ping")
    assert "add consumer extra" in celery("control", "add_consumer", "extra")
    assert app.tasks["add"].apply_async([2, 2], queue="extra").get(timeout=20) == 4
    assert "no longer consuming" in celery("control", "cancel_consumer", "extra")
    assert shared_site.count("consumer WHERE 'extra' = ANY (queues)") == 0


def test_mingle_and_gossip_find_a_neighbour(shared_site, worker):
    second = shared_site.worker(MODULE, "--with-mingle", "--pool=solo", "--loglevel=DEBUG", "-Q", "other")
    assert "mingle: sync with 1 nodes" in second.log
    second.wait_for_log(f"{worker.hostname} joined the party")
    second.stop()


def test_beat_fires(shared_site, worker):
    beat = shared_site.beat(
        MODULE, beat_schedule={"tick": {"task": "note", "schedule": 0.2, "args": ["beat"]}}
    )
    wait_until(lambda: len(runs(shared_site, "beat")) >= 2)
    beat.stop()


@pytest.mark.parametrize(
    ("order", "expected"), [("high_first", "9a 9b 5a 5b 0a 0b"), ("low_first", "0a 0b 5a 5b 9a 9b")]
)
def test_priority_comes_first_and_then_arrival(site, order, expected):
    note = site.app(MODULE).tasks["note"]
    for line in ["5a", "0a", "9a", "0b", "9b", "5b"]:
        note.apply_async(["order", line], priority=int(line[0]))
    worker = site.worker(MODULE, "--pool=threads", "-c1", broker_transport_options={"priority_order": order})

    wait_until(lambda: len(runs(site, "order")) == 6)
    assert runs(site, "order") == expected.split()
    assert "priority_order" not in worker.wait_for_log("succeeded", count=6)


def test_a_revoke_holds_with_no_worker_up(site):
    app = site.app(MODULE)
    note = app.tasks["note"]
    now, later = note.delay("revoked"), note.apply_async(["revoked"], countdown=3600)
    stamped, spared = note.s("revoked").stamp(order="7"), note.s("spared").stamp(order="8")
    stamped, spared = stamped.delay(), spared.apply_async(priority=1)
    app.control.revoke([now.id, later.id])
    app.control.revoke_by_stamped_headers({"order": "7"})
    worker = site.worker(MODULE)

    spared.get(timeout=20)
    for result in (now, later, stamped):
        with pytest.raises(TaskRevokedError):
            result.get(timeout=20)
    assert runs(site, "revoked") == []
    assert worker.log.count("priority_order is not set") == 1


def test_a_broadcast_reaches_every_worker_and_a_topic_its_queue(site):
    topics = Exchange("topics", type="topic")
    queues = [Broadcast("all"), Queue("eu", topics, "orders.eu.#")]
    workers = [site.worker(MODULE, "--pool=solo", task_queues=queues)]
    workers.append(site.worker(MODULE, "--pool=solo", task_queues=[Broadcast("all")]))
    note = site.app(MODULE, task_queues=queues).tasks["note"]

    note.apply_async(["broadcast"], queue="all")
    note.apply_async(["topic"], exchange=topics, routing_key="orders.eu")

    wait_until(lambda: len(runs(site, "broadcast")) == 2 and runs(site, "topic"))
    assert set(runs(site, "broadcast")) == {str(worker.pid) for worker in workers}
    assert runs(site, "topic") == [str(workers[0].pid)]


def test_a_new_worker_ignores_commands_sent_to_its_dead_namesake(site):
    site.worker(MODULE, "--pool=solo", "--hostname=same@test").kill()
    app = site.app(MODULE)
    app.control.shutdown()
    site.worker(MODULE, "--pool=solo", "--hostname=same@test")
    assert app.control.ping(["same@test"], timeout=20)


def test_a_running_task_keeps_its_claim_through_a_lost_connection(site):
    worker = site.worker(MODULE, "-c1", task_acks_late=True)
    other = site.worker(MODULE, "-c1", "-Q", "other", task_acks_late=True)
    app = site.app(MODULE)
    running = app.tasks["gated"].delay("running")
    wait_until(lambda: runs(site, "running"))
    prefetched = app.tasks["add"].delay(1, 1)
    worker.wait_for_log(f"{prefetched.id}] received")

    site.query(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
        "WHERE datname = current_database() AND pid <> pg_backend_pid()"
    )
    other.wait_for_log("Connected to", count=2)
    worker.wait_for_log("Connected to", count=2)
    open_gate(site, "running")

    assert (running.get(timeout=20), prefetched.get(timeout=20)) == ("running", 2)
    wait_until(lambda: site.count("consumer") == 2 and not site.count("message WHERE task IS NOT NULL"))
    assert len(runs(site, "running")) == 1
