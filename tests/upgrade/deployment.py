"""A release and this code on one database."""

import collections
import contextlib
import json
import re
import subprocess
import sys

from celery_workhorse.embedded import binaries
from tests.support import libpq_url, wait_until
from tests.support.site import ROOT, Site
from tests.upgrade import workload
from tests.upgrade.tasks import MODULE

_CLIENT = [sys.executable, "-m", "tests.upgrade.client"]

KEY, OTHER_KEY = "A" * 43, "B" * 43


class Deployment(Site):
    """The processes of one release, called ``old`` or ``new``.

    ``app()`` is in the test's process, and so always this code. Use ``call`` to act as a client.
    """

    def __init__(self, name, url, folder, code):
        super().__init__(
            url,
            folder,
            accept_content=["json", "msgpack"],
            workhorse_encryption_keys=[KEY],
        )
        self.name = name
        self.name_prefix = f"{name}-"
        self.code = [str(code)]

    def start_worker(self, *queues, pool="prefork", slots=2, **settings):
        arguments = [f"--queues={','.join(queues or ['celery'])}", f"--pool={pool}", f"--concurrency={slots}"]
        return self.worker(MODULE, *arguments, **settings)

    def call(self, function, *arguments, **settings):
        """Runs a function of ``workload.py`` in a process of this release, and returns its value."""
        done = self._run([*_CLIENT, function.__name__, json.dumps(arguments)], MODULE, settings)
        assert done.returncode == 0, done.stderr
        reply = json.loads(done.stdout)
        assert reply["code"] == self.code
        return reply["value"]


class Releases:
    """Both deployments, and what their tasks have recorded."""

    def __init__(self, release, url, folder):
        self.folder = folder
        self.released = release.released
        self.old = Deployment("old", url, folder, release.installed)
        self.old.environment.update(release.environment)
        self.old.cwd = folder
        self.new = Deployment("new", url, folder, ROOT)
        self.query, self.count = self.new.query, self.new.count

    def runs(self, prefix=""):
        """For each key, the releases that began it. Fails for a run by any other code, or by a mix."""
        names = {tuple(side.code): side.name for side in (self.old, self.new)}
        found = collections.defaultdict(list)
        with contextlib.suppress(FileNotFoundError):
            for run in map(json.loads, (self.folder / "runs").read_bytes().split(b"\n")[:-1]):
                if run["key"].startswith(prefix):
                    found[run["key"]].append(names[tuple(run["code"])])
        return dict(found)

    def wait_for_runs(self, keys):
        wait_until(lambda: self.runs().keys() >= set(keys), 60, what=f"runs of {keys}")

    def wait_for_tasks(self, count):
        """Until so many are left, in any state."""
        wait_until(lambda: self.count("tasks_view") == count, 60, what=f"{count} live tasks")

    def open_gate(self, *keys):
        for key in keys:
            (self.folder / f"{key}.open").touch()

    def schema_version(self):
        return self.query("SELECT max(version) FROM workhorse.schema_migration")[0][0]

    def end_leases(self):
        """As if the time of every lease had passed."""
        self.query("UPDATE workhorse.consumer SET expires_at = now()")

    def migrate_by_command(self):
        self.new.call(workload.commands, "migrate")

    def migrate_by_script(self):
        """As a DBA would: psql sends it one statement at a time."""
        line = f"migrate --sql --after {self.released.schema_version}"
        script = self.folder / "upgrade.sql"
        script.write_text(self.new.call(workload.commands, line)[line])
        postgres_tool("psql", self.new.url, "--no-psqlrc", "--set=ON_ERROR_STOP=1", "--file", script)

    def close(self):
        self.old.close()
        self.new.close()


def postgres_tool(name, url, *arguments):
    done = subprocess.run(
        [binaries.find() / name, *arguments, libpq_url(url)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def dump_schema(url):
    # Newer versions of pg_dump write a random key for psql.
    dump = re.sub(r"(?m)^\\(un)?restrict .*", "", postgres_tool("pg_dump", url, "--schema-only"))
    # An object's grants are listed in the order in which they were given.
    return re.sub(r"(?m)(^GRANT .*\n)+", lambda grants: "".join(sorted(grants[0].splitlines(True))), dump)


def assert_untroubled(worker):
    """It has run tasks, with no error and no new connection, and stops in good order."""
    assert worker.stop() == 0
    log = worker.wait_for_log("succeeded")
    assert log.count("Connected to") == 1
    assert [line for line in log.splitlines() if "ERROR" in line or "CRITICAL" in line] == []
