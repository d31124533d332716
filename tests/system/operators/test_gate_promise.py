"""The gate's verdict on generated changes, against what a real worker then does with the same calls."""

import collections
import os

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
