"""Has a release store all that it can. Only that release's processes act here."""

from types import SimpleNamespace

from tests.support import wait_until
from tests.upgrade import workload
from tests.upgrade.deployment import KEY, OTHER_KEY
from tests.upgrade.tasks import MODULE, TOKEN

# A worker that has these lacks nothing.
NEXT_DEPLOY = {"test_next_deploy": True, "workhorse_encryption_keys": [KEY, OTHER_KEY]}

BEAT = {
    "beat_scheduler": "celery_workhorse.beat:Scheduler",
    "beat_schedule": {
        name: {"task": "tick", "args": [name], "schedule": 3600} for name in ("due", "not due")
    },
}

# A worker looks for leases that have ended whenever it renews its own.
_REAPS_SOON = {"broker_transport_options": {"lease_seconds": 9}}


def grant(site):
    """To a role for each kind of user that the manual has."""
    for role in ("upgrade_app", "upgrade_reader", "upgrade_producer"):
        if not site.query("SELECT FROM pg_roles WHERE rolname = %s", role):
            site.query(f"CREATE ROLE {role} LOGIN")
        site.query(f"GRANT USAGE ON SCHEMA workhorse TO {role}")
    site.query("GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA workhorse TO upgrade_app")
    for (view,) in site.query("SELECT viewname FROM pg_views WHERE viewname ~ '_view$'"):
        site.query(f"GRANT SELECT ON workhorse.{view} TO upgrade_reader")
    site.query("GRANT EXECUTE ON FUNCTION workhorse.enqueue TO upgrade_producer")


def fill(both):
    """Returns the ids of what is stored, and what must come of it.

    ``results`` has the outcome of each task that is still to end, and ``runs`` the key of each run that the
    calls cause in all. ``again`` are those that a killed worker began with a late ack.
    """
    stored = SimpleNamespace(results={}, runs=[], again=[], folder=both.folder)
    stored.is_first_release = both.released.version == "0.1.0"
    worker = both.old.start_worker(slots=3, **_REAPS_SOON)
    _ended(both, stored)
    _blocked_on_needs(both, stored)
    if not stored.is_first_release:
        _keys_and_ticks(both, stored)
        _awaiting_endings(both, stored)
    _claimed(both, stored)
    worker.kill()
    both.end_leases()
    _waiting(both, stored)
    grant(both.old)
    stored.old_runs = both.runs()
    return stored


def _send(both, stored, *calls, **settings):
    """Each call is its task, its arguments, its options and its result. The first argument is its key."""
    ids = both.old.call(workload.send, *(call[:3] for call in calls), **settings)
    stored.results.update(zip(ids, (call[3] for call in calls), strict=True))
    stored.runs += [call[1][0] for call in calls]
    return ids


def _note(stored, sent):
    stored.results.update(sent["results"])
    stored.runs += sent["runs"]


def _ended(both, stored):
    old = both.old
    stored.finished = old.call(workload.send_every_kind, "finished")
    _note(stored, stored.finished)
    _note(stored, old.call(workload.send_unfinished, "unfinished"))
    stored.group = old.call(workload.save_group, "group/1", "group/2")
    stored.dead = old.call(
        workload.send,
        ["fragile", ["dead/plain"], {}],
        ["mail", ["dead/fragile", TOKEN], {"contract_version": 1}],
    )
    stored.failed_member, stored.failed_body = old.call(workload.send_failing_chord, "failed")
    stored.errors = old.call(workload.outcomes, [*stored.dead, stored.failed_body])
    both.wait_for_runs(stored.finished["runs"])
    # Those that wait on the queue `held`.
    both.wait_for_tasks(3)


def _blocked_on_needs(both, stored):
    calls = [
        ["added", ["needs task"], {}, "needs task"],
        ["grown of late", ["needs version"], {"contract_version": 2}, "needs version"],
        ["mail", ["needs key", "de", TOKEN], {}, {"sent": "needs key de True"}],
    ]
    ids = _send(both, stored, *calls, test_next_deploy=True, workhorse_encryption_keys=[OTHER_KEY])
    needing = ids[:2] if stored.is_first_release else ids
    waits = "tasks_view WHERE task_id = ANY (%s) AND state IN ('blocked', 'scheduled')"
    wait_until(lambda: both.count(waits, needing) == len(needing), what="the worker to set them aside")
    both.wait_for_tasks(3 + len(needing))


def _keys_and_ticks(both, stored):
    _send(both, stored, ["hourly", ["rate/first"], {}, ["rate/first", None]])
    both.wait_for_runs(["rate/first"])
    (stored.over_rate,) = both.old.call(workload.send, ["hourly", ["rate/second"], {}])
    beat = both.old.beat(MODULE, **BEAT)
    wait_until(lambda: both.count("beat_entry") >= 2, what="beat's entries")
    beat.kill()
    both.query("UPDATE workhorse.beat_entry SET last_tick = last_tick - interval '90 min' WHERE name = 'due'")


def _awaiting_endings(both, stored):
    """The other worker takes back the claims of this one, but cannot end them, since it lacks their queue."""
    victim = both.old.start_worker("lost", pool="threads")
    (stored.lost,) = both.old.call(workload.send, ["gated_early", ["lost"], {"queue": "lost"}])
    _send(both, stored, ["finished", ["finish_on"], {"queue": "lost"}, "finish_on"])
    both.wait_for_runs(["lost", "finish_on"])
    victim.kill()
    both.query("UPDATE workhorse.consumer SET expires_at = now() WHERE hostname = %s", victim.hostname)
    wait_until(lambda: both.count("tasks_view WHERE queue = 'lost' AND state = 'blocked'") == 2)


def _claimed(both, stored):
    """Three run, and the fourth is prefetched."""
    slot_holder = "gated_late" if stored.is_first_release else "gated_limited"
    stored.again = ["running", "has the slot"]
    _send(both, stored, [slot_holder, ["has the slot"], {}, "has the slot"])
    both.wait_for_runs(["has the slot"])
    if not stored.is_first_release:
        _send(both, stored, [slot_holder, ["wants the slot"], {}, "wants the slot"])
        wait_until(lambda: both.count("tasks_view WHERE blocked_on = 'limit'") == 2, what="both full limits")
    (stored.started,) = both.old.call(workload.send, ["gated_early", ["started"], {}])
    _send(
        both, stored, ["gated_late", ["running"], {}, "running"], ["late", ["prefetched"], {}, "prefetched"]
    )
    both.wait_for_runs(["started", "running"])
    # Release 0.2 soon hands back what it cannot start.
    if stored.is_first_release:
        wait_until(lambda: both.count("tasks_view WHERE state = 'claimed' AND task = 'late'"))


def _waiting(both, stored):
    old = both.old
    stored.ready = old.call(workload.send_every_kind, "ready")
    _note(stored, stored.ready)
    old.call(workload.commands, "contracts pin pinned_mail 1", "queues pause held")
    # The downgraded call carries its original, which the worker has the version for.
    _send(both, stored, ["pinned_mail", ["pinned", "de", TOKEN], {}, {"sent": "pinned de True"}])
    stored.tomorrow, stored.cancelled, stored.unroutable, stored.too_large = old.call(
        workload.send,
        ["mail", ["tomorrow", "de", TOKEN], {"countdown": 86400}],
        ["late", ["cancelled"], {}],
        *(["late", [key], {"queue": "nobody's"}] for key in ("unroutable", "too large")),
    )
    old.call(workload.commands, f"tasks cancel {stored.cancelled}")
    stored.results[stored.cancelled] = "celery.exceptions.TaskRevokedError: revoked"
    if not stored.is_first_release:
        # Any live worker ends these at once, so they are written here as an ending writes them.
        block = "UPDATE workhorse.message SET due_at = 'infinity', blocked_on = %s WHERE task_id = %s"
        both.query(block, "unroutable", stored.unroutable)
        both.query(block, "chord_too_large", stored.too_large)
