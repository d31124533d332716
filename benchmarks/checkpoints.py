"""What a checkpoint and a read of ``stopping`` cost, and how soon a task hears of a cancel or a shutdown."""

import contextlib
import statistics
import time

from benchmarks.report import Samples, print_ratios
from benchmarks.rig import Rig
from benchmarks.tasks import ARGUMENTS, MODULE
from celery_workhorse import Contract, Version, contract_task

CHECKPOINTS = 10_000
READS = 1_000_000

_KINDS = {"without a contract": "plain_checkpoints", "with a contract": "checked_checkpoints"}
_POOLS = ("prefork", "threads", "gevent", "solo")


def register(app, stamp):
    def checkpoints(self, count, reads, after=0, **arguments):
        """Calls of ``delay`` with the same arguments take turns with the first and the last twentieth."""
        part, saves, sends = count // 20, [], []
        for after in range(count):
            began = time.perf_counter()
            self.checkpoint(after=after)
            saves.append((saved := time.perf_counter()) - began)
            if not part <= after < count - part:
                self.apply_async([count, reads, after], arguments, queue="unread")
                sends.append(time.perf_counter() - saved)
        began = time.perf_counter()
        for _ in range(reads):
            if self.stopping:
                break
        read = (time.perf_counter() - began) / reads
        return [*map(statistics.median, (saves[:part], saves[-part:], sends[:part], sends[-part:])), read]

    contract = Contract(Version(1, payload={"type": "object", "properties": {"after": {"type": "integer"}}}))
    app.task(checkpoints, name="plain_checkpoints", bind=True)
    contract_task(app, name="checked_checkpoints", bind=True, contract=contract)(checkpoints)

    @app.task(name="until_stopped", bind=True)
    def until_stopped(self):
        stamp()
        while not self.stopping:
            time.sleep(0.001)
        stamp()
        self.checkpoint()


def cost(postgres, folder, options):
    times = Samples()
    with contextlib.closing(Rig(folder, postgres.create_database("cost"), bench_checkpoints=True)) as rig:
        tasks = rig.app(MODULE).tasks
        with rig.working():
            for _ in range(options.rounds):
                for kind, name in _KINDS.items():
                    *calls, read = tasks[name].delay(CHECKPOINTS, READS, **ARGUMENTS).get(timeout=600)
                    for label, seconds in zip(
                        ("first, ms", "last, ms", "delay, ms", "last delay, ms"), calls, strict=True
                    ):
                        times.add(label, kind, seconds * 1e3)
                    times.add("stopping, µs", kind, read * 1e6)
    times.print_medians()
    ratios = []
    for kind in _KINDS:
        first, last = (
            times.ratio("first, ms", kind, kind, "delay, ms"),
            times.ratio("last, ms", kind, kind, "last delay, ms"),
        )
        ratios += [
            (f"a checkpoint {kind}, to delay()", first, ("<=", 2)),
            (
                "the last ones to the first, each in calls of delay()",
                [b / a for a, b in zip(first, last, strict=True)],
                ("<=", 1.1),
            ),
        ]
    print_ratios(ratios)


def stopping(postgres, folder, options):
    times = Samples()
    with contextlib.closing(Rig(folder, postgres.create_database("stop"), bench_checkpoints=True)) as rig:
        app = rig.app(MODULE)

        def started():
            rig.forget_starts()
            result = app.tasks["until_stopped"].delay()
            rig.starts(1)
            return result

        def seconds_to_exit(worker):
            began = time.monotonic()
            worker.stop()
            return time.monotonic() - began

        for _ in range(options.rounds):
            for pool in _POOLS:
                worker = rig.worker(MODULE, f"--pool={pool}", worker_enable_remote_control=False)
                result, cancelled_at = started(), time.monotonic()
                result.revoke()
                times.add("a cancel is seen, s", pool, rig.starts(2)[1] - cancelled_at)
                result = started()
                times.add("exit with a task, s", pool, seconds_to_exit(worker))
                result.revoke()
                worker = rig.worker(MODULE, f"--pool={pool}", worker_enable_remote_control=False)
                result.get(timeout=60, propagate=False)
                times.add("exit with none, s", pool, seconds_to_exit(worker))
    times.print_medians()
