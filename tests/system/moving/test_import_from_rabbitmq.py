import signal
from datetime import datetime, timedelta, timezone

import pytest
from kombu import Exchange, Queue

from tests.support import wait_until
from tests.support.operating import Console
from tests.system.moving.tasks import MODULE, runs
from tests.system.moving.test_import import publish

pytestmark = pytest.mark.faults


def test_a_queue_is_left_alone_until_its_worker_has_given_back_its_eta_tasks(from_rabbitmq):
    move = from_rabbitmq
    worker = move.old_worker("--pool=solo")
    later = move.old_app().tasks["mark"].apply_async(["later"], countdown=3600)
    worker.wait_for_log("received")
    assert "has a consumer" in move.run(code=1)["reasons"][0]["reason"]
    worker.stop()
    move.run()
    assert move.site.query("SELECT task_id FROM workhorse.message WHERE due_at > now()") == [(later.id,)]


def test_without_names_it_reads_the_queues_that_the_apps_routes_name(from_rabbitmq):
    move = from_rabbitmq
    move.site.settings["task_routes"] = {"mark": {"queue": "mail"}, "add": {"queue": "never-declared"}}
    sent = move.old_app().tasks["mark"].delay("x")
    assert "rabbitmqctl list_queues" in move.run()["warnings"][0]
    assert move.ids() == [sent.id]


def test_quorum_queues_move_with_the_eta_tasks_in_their_delay_queues(from_rabbitmq):
    move, site = from_rabbitmq, from_rabbitmq.site
    quorum = {"exchange": Exchange("celery", "topic"), "queue_arguments": {"x-queue-type": "quorum"}}
    site.settings["task_queues"] = [
        Queue("celery", routing_key="celery", **quorum),
        Queue("mail", routing_key="letters", **quorum),
    ]
    # A worker declares the delay queues.
    move.old_worker("--pool=solo").stop()
    old = move.old_app()
    mark, next_month = old.tasks["mark"], datetime.now(timezone.utc) + timedelta(days=30)
    later = {
        queue: mark.apply_async(["later"], eta=next_month, queue=queue).id for queue in ("celery", "mail")
    }
    publish(old, {"not": "a task"})
    labels = [f"n{number}" for number in range(300)]
    for label in labels:
        mark.delay(label)
    assert {"queue": "celery_delayed_21", "moved": 2, "left": 0} in move.run("--dry-run")["queues"]

    assert move.run("mail")["moved"] == 1
    for count in (1, 4):
        point = ("operations.importing.rabbitmq_source:RabbitMQSource", "remove", "before", count)
        killed = site.celery(MODULE, "workhorse", "queues", "import", move.url, test_kill_at=point)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
    mark.apply_async(["soon"], countdown=3)
    done = move.run(code=1)
    assert (done["left"], done["moved_earlier"] > 0) == (1, True)
    assert site.query(
        "SELECT queue, task_id FROM workhorse.message WHERE due_at - %s BETWEEN '-5s' AND '5s' ORDER BY 1",
        next_month,
    ) == list(later.items())
    site.worker(MODULE, "--pool=solo")
    wait_until(lambda: site.count("message WHERE task IS NOT NULL") == 2)
    assert sorted(runs(site)) == sorted([*labels, "soon"])


def test_a_wrong_password_is_not_shown(from_rabbitmq):
    url = from_rabbitmq.url.replace(":guest@", ":hunter2@")
    printed = Console(from_rabbitmq.site.app())("queues", "import", url, code=3)
    assert ("ACCESS_REFUSED" in printed, "hunter2" in printed) == (True, False)
