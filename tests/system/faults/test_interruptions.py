"""Deaths and stalls at the worst moment: between two steps that belong together."""

import contextlib
import os
import signal

import pytest
from celery import chord

from celery_workhorse.broker.lease import Lease
from celery_workhorse.db import claims
from celery_workhorse.db.database import Database
from celery_workhorse.db.endings import Ending
from tests.support import wait_until
from tests.system.broker.tasks import MODULE, open_gate, runs
from tests.system.faults.helpers import late_ack, wait_until_empty

BLOCKED = "FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"


@pytest.mark.faults
@pytest.mark.parametrize("deduplicate", [False, True])
@pytest.mark.parametrize("victim", ["child", "worker"])
def test_a_member_that_dies_while_its_ending_is_written_still_ends_its_chord(site, sql, victim, deduplicate):
    late_ack(site)
    site.settings.update(task_reject_on_worker_lost=True, worker_deduplicate_successful_tasks=deduplicate)
    worker = site.worker(MODULE)
    app = site.app(MODULE)
    result = chord([app.tasks["gated"].s("member")], app.tasks["echo"].s()).delay()
    (child,) = wait_until(lambda: runs(site, "member"))

    with sql.transaction():
        sql.execute("SELECT FROM workhorse.chord FOR UPDATE")
        open_gate(site, "member")
        ((session,),) = wait_until(lambda: site.query(f"SELECT pid {BLOCKED}"))
        assert site.count("result WHERE state = 'SUCCESS'") == 0
        if victim == "child":
            os.kill(int(child), signal.SIGKILL)
        else:
            worker.kill()
        site.query("SELECT pg_terminate_backend(%s, 10000)", session)
    if victim == "worker":
        site.worker(MODULE)

    assert result.get(timeout=60) == ["member"]
    wait_until_empty(site)


def test_a_connection_that_is_left_in_a_transaction_is_never_used_again(site):
    """As when a soft time limit strikes right after BEGIN."""
    echo = site.app(MODULE).tasks["echo"]
    echo.delay()
    Database.at(site.url).run("BEGIN")
    echo.delay()
    assert site.count("message") == 2


def test_a_lease_that_ends_while_an_ending_is_being_written_does_not_hand_that_task_back(site):
    site.app(MODULE).tasks["echo"].delay()
    database = Database.at(site.url)
    lease = Lease(database, "test", None, ["celery"])
    (row,) = claims.claim(database, claims.ready(lease.id, "celery", 1))
    lease.queue_ending(Ending(row.id, "succeeded").encode())

    class Overtaken:
        encoding = database.encoding

        def run(self, *statement, **options):
            lease.end()
            return database.run(*statement, **options)

    lease.write_endings(Overtaken())
    assert site.count("message") == 0


def test_a_lease_ends_although_another_thread_is_still_writing_its_last_ending(site):
    echo = site.app(MODULE).tasks["echo"]
    echo.delay()
    unstarted = echo.delay()
    database = Database.at(site.url)
    lease = Lease(database, "test", None, ["celery"])
    done, waiting = sorted(claims.claim(database, claims.ready(lease.id, "celery", 2)))
    lease.held.update([done.id, waiting.id])
    lease.wind_down([done.id, waiting.id])
    lease.queue_ending(Ending(done.id, "succeeded").encode())

    with contextlib.closing(database.connect()) as other:
        other.run("BEGIN")
        other.run("SELECT FROM workhorse.message WHERE id = $1 FOR UPDATE", done.id)

        class UnlockedAfterOneTry:
            encoding, options = database.encoding, database.options

            def run(self, *statement, **options):
                rows = database.run(*statement, **options)
                other.run("ROLLBACK")
                return rows

        lease.database = UnlockedAfterOneTry()
        lease.end()
    assert site.query("SELECT task_id, state FROM workhorse.tasks_view") == [(unstarted.id, "ready")]
    assert site.count("consumer") == 0


@pytest.mark.faults
def test_a_soft_time_limit_does_not_strike_while_the_ending_of_a_chords_last_member_waits(site, sql):
    app, worker = site.app(MODULE), site.worker(MODULE)
    member = app.tasks["gated"].si("member").set(soft_time_limit=2)
    with sql.transaction():
        body = chord([member, app.tasks["echo"].si(1)], app.tasks["echo"].s()).delay()
        wait_until(lambda: site.count("chord_part"))
        sql.execute("SELECT FROM workhorse.chord FOR UPDATE")
        open_gate(site, "member")
        waiting = f"SELECT {BLOCKED} AND query_start < now() - interval '3 s'"
        wait_until(lambda: site.query(waiting))

    assert body.get(timeout=15) == ["member", 1]
    wait_until_empty(site)
    assert "SoftTimeLimitExceeded" not in worker.wait_for_log("succeeded")
