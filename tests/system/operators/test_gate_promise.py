"""The gate's verdict on generated changes, against what a real worker then does with the same calls."""

import collections
import os

import pytest

from tests.support import wait_until
from tests.support.operating import Console
from tests.system.operators import generated_changes
from tests.system.operators.generated_changes import MODULE

SEED = int(os.environ.get("GATE_SEED", 1))


def by_case(verdict):
    kinds = collections.defaultdict(set)
    for problem in verdict["problems"]:
        kinds[problem["task"].removesuffix(".renamed")].add(problem["kind"])
    return kinds


def test_what_the_gate_passes_runs_and_what_runs_is_not_called_broken(site):
    site.settings.update(seed=SEED, workhorse_defer_seconds=0)
    cases, lock = generated_changes.cases(SEED), site.folder / "contracts.lock"
    old = site.app(MODULE, release="old")
    Console(old)("contracts", "check", "--lock", lock, "--update")
    results = [generated_changes.send(old, case) for case in cases]

    console = Console(site.app(MODULE, release="new"))
    verdict = console.json("contracts", "check", "--baseline", lock, code=1)
    found, found_by_lock = (
        by_case(verdict),
        by_case(console.json("contracts", "check", "--lock", lock, code=1)),
    )
    site.worker(MODULE, "--pool=solo", "--loglevel=CRITICAL", release="new")
    wait_until(lambda: site.count("message") == 0, 120)
    succeeded = {
        task_id for (task_id,) in site.query("SELECT task_id FROM workhorse.result WHERE state = 'SUCCESS'")
    }

    seen = collections.Counter()
    for case, sent in zip(cases, results, strict=True):
        name = case.old.name
        failed = [call for call, result in zip(case.calls, sent, strict=True) if result.id not in succeeded]
        if not failed:
            assert found[name] <= {"refuted"}, case
        elif not found[name]:
            # The only way past it is a value that did not exist yet, and the verdict has said so.
            assert {route for route, *_ in failed} <= {"later step", "callback"}, case
            assert any(f" of {name}," in line for line in verdict["not_tried"]), case
            assert case.change in ("tighten", "break migration for some"), case
        if failed and case.contract in (None, "same version"):
            assert found_by_lock[name], case
        seen[bool(failed), bool(found[name])] += 1
    assert min(seen[True, True], seen[False, False]) > len(cases) / 5


def placed(case, release, call, got):
    """Whether each value is in the parameter that its caller meant, if the function that ran has that one."""
    route, args, kwargs = call
    meant = {**dict(zip(getattr(case, release).positional, args, strict=False)), **kwargs}
    got = got[0] if route == "starmap" else got
    return all(got[name] == value for name, value in meant.items() if name in got)


@pytest.mark.parametrize(
    "order", [("old", "new"), ("new", "old"), pytest.param(("old new",), marks=pytest.mark.faults)], ids=str
)
def test_no_call_of_a_plain_task_fails_whichever_release_sends_it_and_whichever_comes_first(site, order):
    site.settings.update(seed=SEED, plain_cases=True)
    cases, lock = generated_changes.plain_cases(SEED), site.folder / "contracts.lock"
    apps = {release: site.app(MODULE, release=release) for release in ("old", "new")}
    Console(apps["old"])("contracts", "check", "--lock", lock, "--update")
    refused = by_case(Console(apps["new"]).json("contracts", "check", "--lock", lock, code=1))
    sent = [
        (case, release, call, result)
        for case in cases
        for release, calls in (("old", case.calls), ("new", case.new_calls))
        for call, result in zip(calls, generated_changes.send(apps[release], case), strict=True)
    ]

    for step in order:
        workers = [site.worker(MODULE, "--pool=solo", "-l", "ERROR", release=one) for one in step.split()]
        unsettled = "message WHERE task IS NOT NULL" + (
            "" if step == order[-1] else " AND blocked_on IS NULL"
        )
        wait_until(lambda rows=unsettled: site.count(rows) == 0, 120)
        if step != order[-1]:
            waiting = [(case, release) for case, release, _, result in sent if not result.ready()]
            # A worker takes all that its own release sends, and after a change that passes, all old calls.
            assert {release for _, release in waiting} == set(order) - {step}
            assert step == "old" or all(refused[case.old.name] for case, _ in waiting)
            assert len(waiting) > len(sent) / 20
            workers[0].stop()

    assert site.query("SELECT task, error FROM workhorse.dead_letter") == []
    for case, release, call, result in sent:
        assert placed(case, release, call, result.get(timeout=1)), (case, call)
