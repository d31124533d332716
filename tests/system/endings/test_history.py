"""The history of attempts, the totals, and how long each is kept."""

import pytest

from celery_workhorse.db import housekeeping, totals
from celery_workhorse.db.database import Database
from celery_workhorse.db.settings import History
from tests.support import wait_until
from tests.support.operating import Console, dead_letter, new_role, url_only
from tests.system.endings.history_tasks import MODULE
from tests.system.endings.tasks import wait_until_ended
from tests.system.faults.helpers import wait_until_empty


def stored_text(site):
    rows = site.query("SELECT a::text, convert_from(arguments, 'UTF8') FROM workhorse.attempt a")
    return str(rows)


def test_an_attempt_records_who_ran_what_and_when(site):
    site.settings.update(workhorse_history="full")
    worker, app = site.worker(MODULE, test_marked=True), site.app(MODULE, test_marked=True)
    last = (app.tasks["nap"].si("nap", 0.2) | app.tasks["log_in"].si("nobody", "canary")).delay()
    wait_until_ended(site, last.id)

    first_id = last.parent.id
    assert site.query(
        "SELECT task_id, task, contract_version, queue, worker, attempt, parent_id, root_id, outcome, "
        "error_type, enqueued_at < started_at, finished_at - started_at >= '0.2 s' "
        "FROM workhorse.attempts_view ORDER BY finished_at"
    ) == [
        (first_id, "nap", None, "celery", worker.hostname, 1, None, first_id, "succeeded", None, True, True),
        (
            last.id,
            "log_in",
            "1",
            "celery",
            worker.hostname,
            1,
            first_id,
            first_id,
            "failed",
            "KeyError",
            True,
            False,
        ),
    ]
    assert ("nobody" in stored_text(site), "canary" in stored_text(site)) == (True, False)

    site.query("DELETE FROM workhorse.result")
    shown = url_only(site).json("tasks", "show", first_id)
    assert (shown["task"]["state"], [*shown["call"]["payload"].values()]) == ("succeeded", ["nap", 0.2])
    assert [attempt["worker"] for attempt in shown["attempts"]] == [worker.hostname]


def test_a_key_that_is_marked_later_is_hidden_and_then_removed(site):
    site.settings.update(workhorse_sensitive_keys=[])
    worker = site.worker(MODULE)
    results = [
        site.app(MODULE).tasks["log_in"].delay(*args, **kwargs)
        for args, kwargs in ((["ann", "canary"], {}), (["ann"], {"token": "canary" * 400}))
    ]
    wait_until_empty(site)
    worker.stop()
    assert stored_text(site).count("canary") > 1

    Console(site.app(MODULE, test_marked=True))("contracts", "sync")
    for result in results:
        assert url_only(site).json("tasks", "show", result.id)["call"]["payload"] == {"user": "ann"}
    site.worker(MODULE, test_marked=True)
    wait_until(lambda: "canary" not in stored_text(site))
    assert stored_text(site).count("ann") == 2


def test_long_arguments_are_cut_and_those_behind_a_callers_own_repr_are_left_out(site):
    site.worker(MODULE, workhorse_history="full")
    echo = site.app(MODULE).tasks["echo"]
    long = echo.delay({"text": "é" * 100_000, "items": list(range(10_000))})
    hidden = echo.apply_async(["canary"], argsrepr="(...)")
    wait_until_empty(site)

    (shown,) = url_only(site).json("tasks", "show", long.id)["call"]["payload"].values()
    assert (shown["text"][-2:], shown["items"][:2], shown["items"][-1]) == ("é…", [0, 1], "…")
    assert site.count("attempt WHERE octet_length(arguments) <= 1024") == 1
    assert site.count("attempt WHERE task_id = %s AND arguments IS NULL", hidden.id) == 1


@pytest.mark.parametrize(
    ("mode", "rows"), [("declared", [(None,)]), ("no_arguments", [(None,)]), ("off", [])]
)
def test_the_setting_keeps_less_but_the_totals_stay(site, mode, rows):
    site.worker(MODULE, workhorse_history=mode)
    site.app(MODULE).tasks["echo"].delay(1).get(timeout=20)
    assert site.query("SELECT arguments FROM workhorse.attempt") == rows
    assert site.query("SELECT task, attempts FROM workhorse.stats_view") == [("echo", 1)]


def test_a_wrong_setting_stops_the_worker_before_it_claims(site):
    site.app(MODULE).tasks["echo"].delay()
    done = site.celery(MODULE, "worker", "--pool=solo", workhorse_history=True)
    assert 'workhorse_history must be "declared", "full"' in done.stdout + done.stderr
    assert site.count("message WHERE consumer IS NULL") == 1


def test_totals_are_the_same_before_and_after_they_are_rolled_up(site):
    database = Database.at(site.url)
    database.check()
    counted = (
        "SELECT attempts, run_seconds, run_histogram[1:3], run_histogram[21], wait_histogram[12] "
        "FROM workhorse.stats_view"
    )
    for times in (1, 2):
        site.query(
            "INSERT INTO workhorse.uncounted_attempt SELECT '2030-01-01Z', run, 2, 't', '', 'q', 'succeeded' "
            "FROM unnest('{0,0.0078125,0.0078125,4000}'::float8[]) run"
        )
        expected = [(4 * times, 4000.015625 * times, [times, 0, 2 * times], times, 4 * times)]
        assert site.query(counted) == expected
        housekeeping.count_attempts(database)
        assert (site.query(counted), site.count("uncounted_attempt")) == (expected, 0)


def prune(database):
    while housekeeping.prune_history(database):
        pass


def test_history_is_pruned_by_age_and_by_rows_with_no_right_but_to_change_rows(site):
    Database.at(site.url).check()
    site.query(
        "INSERT INTO workhorse.attempt (enqueued_at, finished_at, attempt, task, queue, outcome) "
        "SELECT now(), now() - (5000 - n) * interval '1 minute', n, 't', 'q', 'succeeded' "
        "FROM generate_series(1, 5000) n"
    )
    site.query(
        "INSERT INTO workhorse.attempt_total SELECT now() - days * interval '1 day', 't', '', 'q', 'failed', "
        "days, 0, 0, '{}', '{}' FROM unnest('{1,33}'::int[]) days"
    )
    database = Database.at(new_role(site, "SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA workhorse"))
    kept = "SELECT min(attempt), count(*) FROM workhorse.attempt"

    housekeeping.store_retention(database, "one", ["q"], 14, History("full", 2, 5_000_000))
    prune(database)
    assert site.query(kept) == [(2121, 2880)]
    housekeeping.store_retention(database, "one", ["q"], 14, History("full", 2, 100))
    housekeeping.store_retention(database, "two", ["other"], 14, History("full", 2, 500))
    prune(database)
    assert site.query(kept) == [(4501, 500)]
    while totals.tidy(database):
        pass
    assert site.query("SELECT attempts FROM workhorse.attempt_total") == [(1,)]


def test_a_short_retention_covers_only_the_queues_that_nobody_wants_kept_longer(site):
    echo, database = site.app(MODULE).tasks["echo"], Database.at(site.url)
    dead_letter(site, *(echo.apply_async(queue=queue) for queue in ("own", "shared", "other", "unserved")))
    site.query("UPDATE workhorse.dead_letter SET died_at = now() - interval '2 days'")
    housekeeping.store_retention(database, "patient", ["shared", "other"], 14, History("full", 3, 1000))

    site.worker(MODULE, "--queues=own,shared", workhorse_dead_letter_days=1)
    wait_until(lambda: site.count("dead_letter") < 4)
    prune(database)
    queues = site.query("SELECT queue FROM workhorse.dead_letter ORDER BY queue")
    assert queues == [("other",), ("shared",), ("unserved",)]
