"""How long the schema migrations stop a queue that the last release's worker is draining."""

import contextlib
import itertools
import time

from benchmarks.report import print_ratios
from benchmarks.rig import Rig
from benchmarks.scale import fill
from benchmarks.tasks import MODULE
from tests.support import last_release, wait_until

_BACKLOG = 1_000_000


def pause(postgres, folder, options):
    url = postgres.create_database("migration")
    with contextlib.closing(Rig(folder, url)) as old, contextlib.closing(Rig(folder, url)) as new:
        old.environment.update(last_release.build(folder).environment)
        old.cwd = folder
        fill(old, _BACKLOG)
        version = "SELECT max(version) FROM workhorse.schema_migration"
        before = old.query(version)[0][0]
        with old.working():
            old.starts(2000)
            began = time.monotonic()
            done = new.celery(MODULE, "workhorse", "migrate")
            ended, count = time.monotonic(), old.started
            if done.returncode:
                raise SystemExit(done.stderr)
            wait_until(lambda: old.started > count + 2000, what="the old worker to go on")
        starts = [moment for moment in old.starts() if moment > began]
        print(
            f"`migrate` went from version {before} to {old.query(version)[0][0]} in {ended - began:.1f} s, "
            f"with {old.count('message'):,} messages still queued.\n"
        )
    longest = max(later - earlier for earlier, later in itertools.pairwise(starts))
    print_ratios([("the longest gap between two tasks, to a second", [longest], ("<=", 1))])
