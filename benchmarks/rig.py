"""One peer's producer and worker, each in a fresh process."""

import contextlib
import io
import json
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.tasks import MODULE, STAMP
from tests.support.site import Process, Site

# Off for all, since not every peer can do them.
_QUIET = ("--without-gossip", "--without-heartbeat", "--loglevel=WARNING")


class Rig(Site):
    celery_command = (sys.executable, "-m", "celery", "-A", "tests.support.app")

    def __init__(self, folder, url, **settings):
        super().__init__(url, Path(tempfile.mkdtemp(dir=folder)), task_acks_late=True, **settings)
        self._stamps = self.folder / "stamps"

    def measure(self, name, *arguments):
        """Call a function of ``client`` in a producer process."""
        script = f"from benchmarks import client; print(client.{name}(*{arguments!r}))"
        return json.loads(self.python(MODULE, script).stdout.splitlines()[-1])

    @contextlib.contextmanager
    def working(self, *arguments, **settings):
        self.forget_starts()
        release = 2 if self.settings.get("bench_release") else None
        worker = self.worker(MODULE, *_QUIET, *arguments, bench_release=release, **settings)
        try:
            yield worker
            if "ERROR" in worker.log or not worker.alive:
                raise SystemExit(f"The worker failed:\n{worker.log[-3000:]}")
            # Time for the last acks. A warm shutdown would add seconds to every turn.
            time.sleep(0.3)
        finally:
            worker.kill()

    def fork_workers(self, count):
        """From one process, so that they share most of their memory and their start."""
        script = f"from benchmarks import client; client.fork_workers({count}, {_QUIET!r})"
        self.start_script(script)

    def start_script(self, script):
        environment = self._environment(MODULE, {}, self.folder / "script.ready")
        process = Process([sys.executable, "-c", script], environment, self.folder / "script.log", self.cwd)
        self.processes.append(process)
        return process

    def forget_starts(self):
        self._stamps.write_bytes(b"")

    @property
    def started(self):
        return self._stamps.stat().st_size // STAMP.size

    def starts(self, count=0, seconds=300):
        """When each task began, once ``count`` of them have."""
        deadline = time.monotonic() + seconds
        while self.started < count:
            if time.monotonic() > deadline:
                raise SystemExit(
                    f"Only {self.started} of {count} tasks ran:\n{self.processes[-1].log[-3000:]}"
                )
            time.sleep(0.1)
        return sorted(moment for (moment,) in STAMP.iter_unpack(self._stamps.read_bytes()))

    def drain_rate(self, count):
        return rate(self.starts(count)[:count])

    def close(self):
        with contextlib.redirect_stdout(io.StringIO()):
            super().close()


def rate(moments):
    return (len(moments) - 1) / (moments[-1] - moments[0])
