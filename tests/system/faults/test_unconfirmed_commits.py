"""What a server has said or written without waiting for its disk or its standby may turn out not to be so."""

import contextlib
import os
import signal
import uuid

import pytest

from celery_workhorse.db import claims, endings
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConnectionLost
from celery_workhorse.embedded import Server
from tests.support import wait_until
from tests.support.site import Site
from tests.system.broker.tasks import MODULE, open_gate, runs
from tests.system.faults.helpers import late_ack, wait_until_empty
from tests.system.faults.servers import pgbouncer, stalled_standby

pytestmark = pytest.mark.faults


def test_a_primary_without_its_standby_tells_no_worker_that_its_claim_is_gone(own_site):
    """It may be a former primary, which knows nothing of the claims that its successor has given out."""
    database, claim = (
        Database.at(own_site.url),
        endings.Claim(1, str(uuid.uuid4()), "worker", history=False, arguments=None),
    )
    database.run("INSERT INTO workhorse.queue (name) VALUES ('celery')")
    finish = endings.finish_statement(
        claim.holder, "worker", [endings.Ending(1, "succeeded").encode()], "utf-8", wake=False
    )
    checkpoint = "SELECT workhorse.checkpoint($1, 1, '', '', '', '', NULL, true, NULL, NULL, NULL)"
    for ask in (
        lambda connection: claims.start(connection, claim.holder, "worker", 1, early=False, durable=False),
        lambda connection: claims.look(connection, claim),
        lambda connection: connection.run(checkpoint, claim.holder)[0][0],
        lambda connection: connection.run(finish.sql, *finish.params)[0][1],
    ):
        with contextlib.closing(database.connect()) as connection:
            assert ask(connection) == "lost"
            with (
                stalled_standby(own_site),
                connection.allowing(1),
                pytest.raises(ConnectionLost, match="deadline"),
            ):
                ask(connection)


@pytest.mark.parametrize("crash", ["server", "process"])
def test_an_ending_that_a_crash_takes_back_is_made_up_for_though_pgbouncer_hides_the_crash(tmp_path, crash):
    with Server() as server:
        site = Site(server.create_database("site"), tmp_path, task_ignore_result=True)
        with contextlib.closing(site), pgbouncer(server, "site", pool_size=5) as url:
            late_ack(site, lease_seconds=10, poll_seconds=4)
            site.app(MODULE).tasks["gated"].delay("forgotten")
            quiet = ("--without-gossip", "--without-heartbeat")
            site.worker(MODULE, *quiet, broker_url=url, result_backend=url)
            wait_until(lambda: runs(site, "forgotten"))
            site.query("CHECKPOINT")
            [(writer,)] = site.query("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'")
            os.kill(writer, signal.SIGSTOP)
            open_gate(site, "forgotten")
            wait_until_empty(site)

            os.kill(writer, signal.SIGKILL)
            if crash == "server":
                server.stop("immediate")
                server.start()

            wait_until(lambda: len(runs(site, "forgotten")) == 2, 60)
            wait_until_empty(site)
