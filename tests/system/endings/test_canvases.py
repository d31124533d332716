"""Every ending reaches whoever waits for it."""

import collections
import functools
import operator
import os
import warnings

import celery
import pytest
from celery import chain, chord, group, states
from celery.exceptions import ChordError

from tests.support import wait_until
from tests.support.operating import url_only
from tests.system.broker.tasks import runs
from tests.system.endings.generated_canvases import WAYS, Canvas
from tests.system.endings.tasks import MODULE, dead_letters
from tests.system.faults.helpers import wait_until_empty

# For a wider search by hand.
SEEDS = int(os.environ.get("CANVAS_SEEDS", "4"))


def run_canvases(site, ways, seeds, pool="prefork"):
    site.settings["workhorse_defer_seconds"] = 0
    app = site.app(MODULE)
    canvases = [Canvas(app, 1000 * seed + n, way) for seed in range(seeds) for n, way in enumerate(ways)]
    results = [canvas.signature().delay() for canvas in canvases]
    app.control.revoke([canvas.chosen for canvas in canvases if canvas.way == "revoked"])
    site.worker(MODULE, f"--pool={pool}", "--loglevel=ERROR")
    wait_until_empty(site, 60 + 10 * seeds)

    ran = collections.Counter(runs(site, "steps"))
    wrong = []
    for canvas, result in zip(canvases, results, strict=True):
        ended = {task_id: app.AsyncResult(task_id).state for task_id in canvas.ids}
        own, expected = ended.pop(canvas.chosen), WAYS[canvas.way]
        unfinished = [task_id for task_id, state in ended.items() if state not in states.READY_STATES]
        # One that has run has succeeded, and one that has not has been told why.
        untrue = [key for key, state in ended.items() if (state == "SUCCESS") != bool(ran[f"{key} 0"])]
        if expected == "SUCCESS":
            untrue += [task_id for task_id, state in ended.items() if state != "SUCCESS"]
        repeated = [task_id for task_id in canvas.ids if ran[f"{task_id} 0"] > 1 or ran[f"{task_id} 1"] > 1]
        if own != expected or unfinished or untrue or repeated or not (result.ready() or own == "PENDING"):
            wrong.append(f"{canvas}: {own}, {unfinished=}, {untrue=}, {repeated=}, {result.ready()=}")
    assert not wrong, f"{len(wrong)} of {len(canvases)}:\n" + "\n".join(sorted(wrong, key=len))


@pytest.mark.parametrize("acks_late", [False, True])
def test_every_generated_canvas_ends_with_each_task_run_once_at_most(site, acks_late):
    site.settings["task_acks_late"] = acks_late
    run_canvases(site, WAYS, SEEDS)
    assert site.count("chord WHERE state = 'open'") == 0
    url_only(site)("dead", "discard", "--all", "--yes")
    assert site.count("chord_part") == 0


def test_every_generated_canvas_ends_on_another_backend(site, redis_url):
    site.settings["result_backend"] = redis_url
    run_canvases(
        site, ["succeed", "retry", "fail", "reject", "revoked", "expired", "unknown"], SEEDS, "threads"
    )


def test_a_revoked_step_of_a_chain_fails_the_chord_around_it(site):
    app = site.app(MODULE)
    step = app.tasks["step"]
    first, second = step.si().set(task_id="first"), step.si().set(task_id="second")
    result = chord([first | second, step.si()], step.si()).delay()
    app.control.revoke("first")
    site.worker(MODULE)

    with pytest.raises(ChordError, match="TaskRevokedError"):
        result.get(timeout=20, follow_parents=False)
    assert [app.AsyncResult(name).state for name in ("first", "second")] == ["REVOKED", "REVOKED"]


def test_a_failed_chord_fails_the_chord_around_it(site):
    site.worker(MODULE)
    app = site.app(MODULE)
    step, note = app.tasks["step"], app.tasks["note"]
    inner = chord([step.si("fail"), step.si()], step.si().on_error(note.si("errback", "inner")))
    outer = chord([inner, step.si()], step.si())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PendingDeprecationWarning)
        # Celery links it to the bodies of both chords.
        outer.link_error(app.tasks["errback"].s())
    result = outer.delay()

    with pytest.raises(ChordError):
        result.get(timeout=20, follow_parents=False)
    wait_until_empty(site)
    assert (len(runs(site, "steps")), sorted(runs(site, "errback"))) == (3, ["ChordError", "inner"])


@pytest.mark.skipif(celery.VERSION < (5, 6), reason="An older Celery does not revoke a failed chord's body.")
def test_the_revoke_of_a_failed_chords_body_is_committed_with_its_failures(site):
    site.worker(MODULE)
    site.query(
        """
        CREATE TABLE written (transaction_id xid8);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN INSERT INTO public.written VALUES (pg_current_xact_id()); RETURN NULL; END $$;
        CREATE TRIGGER revoke AFTER INSERT ON workhorse.message FOR EACH ROW
            WHEN (NEW.queue LIKE '%pidbox') EXECUTE FUNCTION note();
        CREATE TRIGGER failure AFTER INSERT OR UPDATE ON workhorse.result FOR EACH ROW
            WHEN (NEW.task_id = 'in the body' AND NEW.state = 'FAILURE') EXECUTE FUNCTION note();
        """
    )
    step = site.app(MODULE).tasks["step"]
    chord([step.si("fail")], group(step.si().set(task_id="in the body"), step.si())).delay()
    wait_until(lambda: len(site.query("TABLE written")) >= 2)
    assert len(set(site.query("TABLE written"))) == 1


@pytest.mark.parametrize("join", [chain, lambda *groups: functools.reduce(operator.or_, groups)])
def test_each_task_of_a_chain_of_three_groups_runs_once(site, join):
    site.worker(MODULE)
    note = site.app(MODULE).tasks["note"]
    groups = [group([note.si("groups", f"{number}{side}") for side in "ab"]) for number in range(3)]

    assert join(*groups).delay().get(timeout=20) == ["2a", "2b"]
    wait_until_empty(site)
    assert sorted(runs(site, "groups")) == ["0a", "0b", "1a", "1b", "2a", "2b"]


def test_a_chord_whose_results_are_too_large_fails_as_soon_as_that_is_known(site):
    site.worker(MODULE, "--loglevel=ERROR")
    app = site.app(MODULE)
    members = [app.tasks["text"].si(23 * 1024 * 1024).set(ignore_result=True) for _ in range(3)]
    never = app.tasks["echo"].si().set(queue="unserved")
    result = chord([*members, never], app.tasks["echo"].s()).delay()

    with pytest.raises(ChordError, match=r"too large .* 64 MiB"):
        result.get(timeout=60, follow_parents=False)
    assert wait_until(lambda: dead_letters(site, result.id)) == ["chord_too_large"]
    assert site.count("chord_part") == 0
