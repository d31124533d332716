"""However an attempt ends, a call stays first under its ``Ordered`` key until it is done."""

import time
from pathlib import Path

import psycopg
import pytest
from celery import chord
from celery.exceptions import Reject

from celery_workhorse import Operator, Ordered, Unique, contract_task, finish_on, publish_on
from tests.support import libpq_url, wait_until
from tests.system.flow.tasks import wait_until_no_slot_is_held

pytestmark = pytest.mark.faults


def register(app):
    def begin(key, label):
        """Returns whether it is this call's first attempt."""
        path = Path(app.conf.test_folder) / key
        with path.open("a") as file:
            file.write(label)
        return path.read_text().count(label) == 1

    options = {"bind": True, "limits": [Ordered(by=["key"], name="events")], "tags": ["key"]}

    @contract_task(
        app, name="event", autoretry_for=[OSError], default_retry_delay=0.3, acks_late=True, **options
    )
    def event(self, key, label, how=None, done=0):
        if not begin(key, label):
            return label
        if how == "autoretry":
            raise OSError
        if how == "checkpoint":
            self.checkpoint(done=1)
            raise OSError
        if how == "replace":
            return self.replace(awaited.s(key, label).set(countdown=0.3))
        if how == "requeue":
            raise Reject(requeue=True)
        if how == "reject":
            raise Reject(requeue=False)
        if how == "time limit":
            time.sleep(60)
        if how in ("retry in a transaction", "finish_on"):
            with psycopg.connect(libpq_url(app.conf.broker_url)) as connection, publish_on(connection):
                if how != "finish_on":
                    raise self.retry()
                finish_on(connection, label)
        return label

    @contract_task(app, name="awaited", unique=Unique(by=["key", "label"]), **options)
    async def awaited(self, key, label, how=None):
        if begin(key, label) and how:
            raise self.retry(countdown=0.3)
        return label

    @app.task(name="gather")
    def gather(values):
        return values


@pytest.fixture(scope="module")
def app(shared_site):
    shared_site.settings.update(broker_transport_options={"poll_seconds": 600})
    shared_site.worker(__name__)
    return shared_site.app(__name__)


@pytest.mark.parametrize(
    ("task", "how", "expected"),
    [
        ("event", "autoretry", "aab"),
        ("event", "checkpoint", "aab"),
        ("event", "replace", "aab"),
        ("event", "requeue", "aab"),
        ("event", "retry in a transaction", "aab"),
        ("event", "finish_on", "ab"),
        ("awaited", "retry", "aab"),
    ],
)
def test_the_members_of_a_chord_keep_their_order(shared_site, app, task, how, expected):
    members = [app.tasks[task].s(how, "a", how), app.tasks["event"].s(how, "b")]
    assert chord(members, app.tasks["gather"].s()).delay().get(timeout=20) == ["a", "b"]
    assert (shared_site.folder / how).read_text() == expected
    wait_until_no_slot_is_held(shared_site)


@pytest.mark.parametrize("how", ["reject", "time limit"])
def test_any_dead_letter_holds_its_key(shared_site, app, how):
    first = app.tasks["event"].apply_async((how, "a", how), time_limit=1)
    later = app.tasks["awaited"].delay(how, "b")
    wait_until(lambda: shared_site.count("dead_letter WHERE task_id = %s", first.id))
    Operator(app).redrive(first.id)
    later.get(timeout=20)
    assert (shared_site.folder / how).read_text() == "aab"
    wait_until_no_slot_is_held(shared_site)


def test_a_key_goes_on_after_a_purge_and_after_an_erasure_of_its_dead_letter_during_a_pause(shared_site, app):
    event, operator = app.tasks["event"], Operator(app)
    event.apply_async(("k", "a"), queue="unconsumed")
    failed = event.apply_async(("k", "b", "reject"), tags={"order_id": 1})
    event.apply_async(("k", "c"), tags={"order_id": 1})
    last = event.delay("k", "d")
    with app.connection_for_write() as connection:
        assert connection.default_channel.queue_purge("unconsumed") == 1
    wait_until(failed.failed)
    operator.pause(task="event")
    operator.erase({"order_id": 1})
    operator.resume(task="event")
    last.get(timeout=20)
    assert (shared_site.folder / "k").read_text() == "bd"
    wait_until_no_slot_is_held(shared_site)
