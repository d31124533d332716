import pytest
from celery import chain, chord
from celery.exceptions import ChordError, TaskRevokedError

from tests.support import wait_until
from tests.support.operating import copy_messages
from tests.system.broker.tasks import MODULE, runs


def test_purged_tasks_end_as_revoked_with_all_that_waits_for_them_and_no_errback_runs(site):
    app = site.app(MODULE)
    add, errback, note = (app.tasks[name] for name in ("add", "errback", "note"))
    single = add.apply_async([1, 1], link_error=errback.s(), countdown=3600)
    last = chain(add.s(1, 1), add.s(2)).delay()
    body = chord(
        [add.s(1, 1), add.s(2, 2)], app.tasks["total"].s().on_error(errback.s()).on_error(note.si("sent"))
    )
    body = body.delay()
    elsewhere = add.apply_async([1, 1], queue="other")

    done = site.celery(MODULE, "purge", "--force")
    assert "Purged 4 messages" in done.stdout, done.stderr
    for result in (single, last):
        with pytest.raises(TaskRevokedError):
            result.get(timeout=5, follow_parents=False)
    with pytest.raises(ChordError):
        body.get(timeout=5, follow_parents=False)
    assert site.query("SELECT outcome, count(*) FROM workhorse.attempts_view GROUP BY 1") == [("revoked", 4)]
    assert site.query("SELECT task_id FROM workhorse.tasks_view") == [(elsewhere.id,)]
    assert (runs(site, "errback"), site.count("dead_letter"), site.count("consumer")) == ([], 0, 0)


def test_a_long_queue_with_a_damaged_message_is_purged_whole(site):
    app = site.app(MODULE)
    app.tasks["echo"].delay()
    copy_messages(site, 1200)
    site.query("UPDATE workhorse.message SET envelope = '[' WHERE id = 700")
    count = site.count("message")
    assert app.control.purge() == site.count("attempt WHERE outcome = 'revoked'") == count > 1200
    assert site.count("message") == 0


def test_a_purge_without_the_app_leaves_the_endings_to_a_worker(site):
    result = site.app(MODULE).tasks["note"].apply_async(["purged"], countdown=3600)
    script = "from celery import current_app as app; app.conf.broker_url = {!r}; print(app.control.purge())"
    assert site.python(None, script.format(site.url)).stdout == "1\n"
    site.worker(MODULE, "--pool=solo")
    wait_until(lambda: result.state == "REVOKED")
    assert runs(site, "purged") == []
