"""Celery's first message protocol, which names the task in the body."""

import psycopg
import pytest
from celery import states

from celery_workhorse import publish_on
from tests.support import libpq_url, wait_until

TASKS = "tests.system.broker.tasks"
SETTINGS = {"task_protocol": 1, "accept_content": ["json", "msgpack", "pickle"]}
FORMATS = [
    {"serializer": "json"},
    {"serializer": "json", "compression": "gzip"},
    {"serializer": "msgpack"},
    {"serializer": "pickle", "compression": "bzip2"},
]


@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_a_task_in_any_format_commits_and_rolls_back_with_the_transaction(site, options):
    add = site.app(TASKS, **SETTINGS).tasks["add"]
    with psycopg.connect(libpq_url(site.url)) as connection, publish_on(connection):
        add.apply_async((1, 2), **options)
        connection.rollback()
        kept = add.apply_async((3, 4), countdown=600, **options)
        assert site.count("message") == 0
    rows = site.query("SELECT task, task_id, state FROM workhorse.tasks_view")
    assert rows == [("add", kept.id, "scheduled")]


def test_revoked_and_expired_tasks_end_as_revoked(site):
    app = site.app(TASKS, **SETTINGS)
    add = app.tasks["add"]
    revoked = [add.apply_async((1, 2), **options) for options in FORMATS]
    expired = [add.apply_async((1, 2), expires=0.01, **options) for options in FORMATS]
    app.control.revoke([result.id for result in revoked])
    last = add.delay(2, 2)
    site.worker(TASKS, **SETTINGS)
    assert last.get(timeout=30) == 4
    wait_until(lambda: site.count("message WHERE task IS NOT NULL") == 0)
    assert [result.state for result in revoked + expired] == [states.REVOKED] * 8
