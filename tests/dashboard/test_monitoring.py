"""The metrics and the charts, from the work of a real worker."""

import re

import psycopg
import pytest

from celery_workhorse.dashboard import create_app
from celery_workhorse.db import totals
from celery_workhorse.db.database import Database
from tests.dashboard.serving import press, samples_of, text_of
from tests.support import libpq_url, wait_until
from tests.support.operating import copy_messages, dead_letter, pretend_worker, url_only
from tests.system.operators.releases import MODULE, mend

MANY_TRANSACTIONS = (
    "DO $$ BEGIN FOR n IN 1..10001 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$"
)

# As in celery-exporter's src/exporter.py.
TASK = {"name", "hostname", "queue_name"}
EXPORTER = {
    **{f"celery_task_{name}_total": TASK for name in ("received", "started", "succeeded", "retried")},
    **{f"celery_task_{name}_total": TASK for name in ("rejected", "revoked")},
    "celery_task_failed_total": {*TASK, "exception"},
    **{f"celery_task_{name}_bucket": {*TASK, "le"} for name in ("runtime", "queue_wait_time")},
    **{
        f"celery_task_{name}_{part}": TASK
        for name in ("runtime", "queue_wait_time")
        for part in ("sum", "count")
    },
    **{f"celery_worker_{name}": {"hostname"} for name in ("up", "tasks_active")},
    **{
        f"celery_{name}": {"queue_name"}
        for name in ("queue_length", "active_consumer_count", "active_worker_count")
    },
}


@pytest.fixture
def client(site, app):
    return create_app(site.url, password=None).test_client()


def scrape(client):
    return samples_of(client.get("/metrics").text)


def value(samples, metric, **labels):
    (found,) = (number for (name, has), number in samples.items() if name == metric and has >= labels.items())
    return found


def counters(samples):
    return {key: number for key, number in samples.items() if key[0].startswith("celery_task_")}


def test_the_exporters_metrics_and_the_charts_outlast_pruning_and_a_redrive(site, app, client):
    worker = site.worker(MODULE, "--pool=solo", workhorse_history="off")
    calls = [("echo",), ("echo",), ("fragile", 1), ("stubborn",), ("mail.send", "ann")]
    for result in [app.tasks[name].delay(*args) for name, *args in calls]:
        result.get(timeout=60, propagate=False)
    app.tasks["echo"].apply_async(expires=-1).get(timeout=60, propagate=False)
    before = scrape(client)
    assert {name: {label for label, _ in has} for name, has in before if name[:7] == "celery_"} == EXPORTER
    echo = {"name": "echo", "hostname": "test", "queue_name": "celery"}
    assert [
        value(before, f"celery_task_{name}", **echo)
        for name in ("received_total", "started_total", "succeeded_total", "revoked_total", "runtime_count")
    ] == [3, 2, 2, 1, 2]
    assert value(before, "celery_task_failed_total", name="fragile", exception="OSError") == 1
    assert value(before, "celery_task_runtime_count", name="fragile") == 0
    assert value(before, "celery_task_queue_wait_time_bucket", name="stubborn", le="+Inf") == 2
    assert value(before, "celery_task_retried_total", name="stubborn") == 1
    assert value(before, "celery_worker_up", hostname="test") == 1

    mend(site)
    url_only(site)("dead", "redrive", "--task=fragile")
    wait_until(lambda: value(scrape(client), "celery_task_succeeded_total", name="fragile") == 1)
    assert "2 failures in the last 24 hours" in client.get("/").text
    assert re.search(r"fragile 2 1 0 50\.0%", text_of(client.get("/stats").text))
    assert "Version 2 1 0 0 0.0%" in text_of(client.get("/stats?task=mail.send").text)

    worker.stop()
    redriven = counters(scrape(client))
    assert all(redriven[key] >= number for key, number in counters(before).items())
    site.internal("SELECT workhorse.count_attempts()")
    site.query("UPDATE workhorse.attempt_total SET minute = minute - interval '33 days'")
    while totals.tidy(Database.at(site.url)):
        pass
    assert site.count("attempt_total") == 0
    assert counters(scrape(client)) == redriven
    assert value(scrape(client), "celery_worker_up", hostname="test") == 0

    site.query("UPDATE workhorse.retention SET seen_at = now() - interval '2 hours'")
    site.query("UPDATE workhorse.attempt_counter SET last_finished_at = now() - interval '2 hours'")
    assert "hostname=" not in client.get("/metrics").text


def test_the_gauges_of_a_queue_have_its_name_as_it_was_written(site, app, client):
    queue = 'a"b\\c\nd'
    sent = [app.tasks["echo"].apply_async(queue=queue, countdown=wait) for wait in (0, 0, 0, 3600)]
    dead_letter(site, sent[0])
    site.query("UPDATE workhorse.message SET enqueued_at = now() - interval '90 s'")
    pretend_worker(site, "ann", [queue], {})
    samples = scrape(client)
    assert value(samples, "workhorse_queue_wait_seconds", queue=queue) >= 90
    states = ("ready", "scheduled", "claimed", "blocked")
    assert [value(samples, "workhorse_messages", queue=queue, state=one) for one in states] == [2, 1, 0, 0]
    gauges = ("dead_letters", "queue_consumers", "queue_paused")
    assert [value(samples, f"workhorse_{name}", queue=queue) for name in gauges] == [1, 1, 0]
    assert value(samples, "celery_queue_length", queue_name=queue) == 2
    assert value(samples, "celery_active_worker_count", queue_name=queue) == 1
    assert value(samples, "workhorse_workers") == 1


@pytest.mark.faults
def test_an_old_snapshot_has_a_gauge_and_is_named_on_the_overview_and_in_a_workers_log(site, client):
    with psycopg.connect(libpq_url(site.url), application_name="report") as blocker:
        blocker.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        blocker.execute("SELECT 'hunter2'")
        site.query(MANY_TRANSACTIONS)
        samples = scrape(client)
        assert value(samples, "workhorse_oldest_snapshot_transactions") > 10_000
        assert value(samples, "workhorse_oldest_snapshot_seconds") > 0
        cure = f"pg_terminate_backend({blocker.info.backend_pid})"
        for text in (client.get("/").text, site.worker(MODULE, "--pool=solo").wait_for_log(cure)):
            assert (cure in text, "application report" in text, "hunter2" in text) == (True, True, False)
    assert cure not in client.get("/").text


def test_the_failures_chart_has_each_failure_in_its_hour(site, client):
    site.query(
        "INSERT INTO workhorse.uncounted_attempt "
        "SELECT now() - hours * interval '1 hour', 1, 1, 't', '', 'q', "
        "outcome FROM unnest('{5, 5, 2, 30}'::integer[]) hours, unnest('{failed, retried}'::text[]) outcome"
    )
    counts = [int(count) for count in re.findall(r"Z: (\d+)</title>", client.get("/").text)]
    assert (len(counts), counts[counts.index(2) :][:4], sum(counts)) == (24, [2, 0, 0, 1], 3)


def test_a_chart_draws_each_version_at_its_value_and_its_time(site, client):
    site.query(
        "INSERT INTO workhorse.uncounted_attempt "
        "SELECT date_trunc('minute', now()) - age * interval '1 minute', "
        "1, 1, %s, version, 'q', outcome FROM (VALUES (50, '1', 'succeeded'), (49, '1', 'succeeded'), "
        "(48, '1', 'succeeded'), (10, '2', 'failed'), (10, '2', 'succeeded')) given (age, version, outcome)",
        "<b>send</b>",
    )
    page = client.get("/stats?by=version").text
    chart = page.partition('id="failures"')[2].partition("</section>")[0]
    paths = dict(re.findall(r'class="line (line-[^"]*)" d="([^"]+)"', chart))
    assert paths.keys() == {"line-1", "line-2 dots"}
    (first, *_, last), (dot,) = (re.findall(r"(\d+) ([\d.]+)", path) for path in paths.values())
    assert (first[1], last[1], dot[1]) == ("200.0", "200.0", "33.3")
    assert int(first[0]) < int(last[0]) < 150 < 450 < int(dot[0])
    assert text_of(chart).startswith("> Failure rate 60.0% 30.0% 0")
    assert ("<b>send</b>, version 2" in text_of(chart), "<b>send" in page) == (True, False)


def test_a_filter_that_cannot_work_keeps_the_form(client):
    for query, cause in [
        ("since=monday", "neither an age"),
        ("by=colour", "grouped by"),
        ("percentile=p1", "p50"),
    ]:
        response = client.get(f"/stats?task=kept&{query}")
        assert (response.status_code, cause in response.text, 'value="kept"' in response.text) == (
            400,
            True,
            True,
        )


def test_a_large_backlog_is_counted_once_for_all_who_watch_until_one_acts(site, app, client, monkeypatch):
    monkeypatch.setattr("celery_workhorse.dashboard.queue_counts._ROWS_A_SECOND", 10)
    app.tasks["echo"].delay()
    assert value(scrape(client), "celery_queue_length") == 1
    copy_messages(site, 999)
    assert value(scrape(client), "celery_queue_length") == 1000
    copy_messages(site, 1)
    page = client.get("/").text
    assert ("the backlog was counted" in page, "1,001" in page) == (True, False)
    assert "1,001" in press(client, page, "Pause").text
