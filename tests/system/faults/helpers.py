"""Settings and conditions that the fault tests share."""

import pytest

from tests.support import wait_until

LEASE_SECONDS = 3

_OTHER_POOLS = ["solo", "threads", "gevent"]

every_pool = pytest.mark.parametrize("pool", ["prefork", *_OTHER_POOLS])
every_pool_and_prefork_in_make_test = pytest.mark.parametrize(
    "pool", [pytest.param("prefork", marks=pytest.mark.usual), *_OTHER_POOLS]
)


def late_ack(site, lease_seconds=LEASE_SECONDS, **options):
    site.settings.update(
        task_acks_late=True, broker_transport_options={"lease_seconds": lease_seconds, **options}
    )


def claimed(site):
    return site.count("message WHERE task IS NOT NULL AND consumer IS NOT NULL")


def wait_until_empty(site, seconds=30):
    wait_until(lambda: not site.count("message WHERE task IS NOT NULL"), seconds, what="an empty queue")


def wait_for_pong(app, worker):
    wait_until(lambda: app.control.ping([worker.hostname], timeout=2), 60, what="a reply to ping")
