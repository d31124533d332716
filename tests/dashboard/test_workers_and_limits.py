"""What the dashboard and ``status`` say of workers that are lost, and of queues that a limit holds back."""

import signal
import time

import pytest

from celery_workhorse import Concurrency, ContractTask, Rate
from celery_workhorse.dashboard import create_app
from celery_workhorse.db import housekeeping
from celery_workhorse.db.database import Database
from tests.dashboard.serving import text_of
from tests.support import wait_until
from tests.support.operating import pretend_worker, url_only


def register(app):
    def nap():
        time.sleep(600)

    def nothing():
        pass

    app.task(name="nap")(nap)
    app.task(name="alone", base=ContractTask, limits=[Concurrency(1)])(nap)
    app.task(name="hourly", base=ContractTask, limits=[Rate(1, per=3600)])(nothing)


def page(site, address):
    return create_app(site.url, password=None).test_client().get(address).text


def lost(site):
    return url_only(site).json("status")["lost_workers"]


def test_a_killed_worker_stays_for_an_hour_as_lost_with_what_it_held(site):
    site.settings["broker_transport_options"] = {"lease_seconds": 2}
    running, prefetched = (site.app(__name__).tasks["nap"].delay().id for _ in range(2))
    worker = site.worker(__name__, "--concurrency=1")
    wait_until(lambda: site.count("message WHERE started_at IS NOT NULL"))
    assert lost(site)["total"] == 0
    ((before,),) = site.query("SELECT now()")
    worker.kill()
    (alone,) = wait_until(lambda: lost(site)["latest"])
    held = f"{running} nap was running {prefetched} nap had not started"
    assert f"2 tasks, until another worker is up {held}" in text_of(page(site, "/workers"))

    other = site.worker(__name__, "--pool=solo", "--queues=other")
    wait_until(lambda: site.count("lost_worker"))
    assert lost(site)["latest"] == [{**alone, "handed_back": True}]
    ((seconds,),) = site.query(
        "SELECT date_part('epoch', last_seen_at - %s) FROM workhorse.lost_worker", before
    )
    assert abs(seconds) < 2
    workers = page(site, "/workers")
    assert "1 live, 1 lost" in text_of(workers)
    assert f"2 tasks, handed back {held}" in text_of(workers)
    assert f'href="/tasks/{running}"' in workers
    assert "1 Workers 1 lost" in text_of(page(site, "/"))
    assert f"nap[{running}]" in url_only(site)("status")

    other.stop()
    database = Database.at(site.url)
    for age, kept in (("59 min", 1), ("61 min", 0)):
        site.query("UPDATE workhorse.lost_worker SET reaped_at = now() - %s::interval", age)
        assert lost(site)["total"] == kept
        housekeeping.prune_queues(database)
        assert site.count("lost_worker") == kept


@pytest.mark.faults
def test_a_frozen_worker_is_lost_only_until_it_comes_back(site):
    site.settings["broker_transport_options"] = {"lease_seconds": 2}
    frozen, _ = (site.worker(__name__, "--pool=solo") for _ in range(2))
    frozen.signal_all(signal.SIGSTOP)
    wait_until(lambda: site.count("lost_worker"))
    assert [one["hostname"] for one in lost(site)["latest"]] == [frozen.hostname]
    frozen.signal_all(signal.SIGCONT)
    wait_until(lambda: site.count("workers_view") == 2 and not lost(site)["total"])


def test_of_thousands_of_lost_workers_the_latest_are_listed_and_all_are_counted(site):
    site.app(__name__).tasks["nap"].delay()
    site.query(
        "INSERT INTO workhorse.lost_worker SELECT gen_random_uuid(), 'pod' || n, 1, '{celery}', "
        "now() - n * interval '1 s', 0, '[]' FROM generate_series(1, 3000) n"
    )
    pretend_worker(site, "long gone", ["celery"], {}, seconds=-4000)
    found = lost(site)
    assert (found["total"], found["latest"][0]["hostname"], len(found["latest"])) == (3000, "pod1", 50)
    assert "the latest 50 of 3,000" in page(site, "/workers")


def test_a_queue_behind_a_limit_shows_its_wait_and_the_limit(site):
    tasks = site.app(__name__).tasks
    sent = {name: [tasks[name].delay().id for _ in range(3)] for name in ("alone", "hourly")}
    site.worker(__name__, "--pool=threads")
    wait_until(lambda: site.count("message WHERE blocked_on = 'limit' AND due_at = 'infinity'") == 4)
    site.query("UPDATE workhorse.message SET enqueued_at = now() - interval '3 hours'")
    wait_until(lambda: site.query("SELECT wait_seconds FROM workhorse.queues_view") == [(0,)])
    overview = page(site, "/")
    reasons = [
        "the concurrency limit alone (1 of 1 slots in use)",
        "the rate limit hourly (1 of 1 starts in 3600 s used)",
    ]
    for words in ("3h Longest wait", "celery behind a limit", *(f"{one} celery 2 3h" for one in reasons)):
        assert words in text_of(overview)
    assert f'href="/tasks/{sent["alone"][1]}"' in overview
    for command in (["status"], ["queues", "list"]):
        printed = " ".join(url_only(site)(*command).split())
        assert all(f"celery 2 3h {one}" in printed for one in reasons), printed
