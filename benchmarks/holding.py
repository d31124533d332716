"""What a pause costs beside a large backlog, and what many queues cost a worker."""

import contextlib
import time

import psutil

from benchmarks import deploys
from benchmarks.profiles import cpu_seconds
from benchmarks.report import Samples, print_ratios, print_table
from benchmarks.rig import Rig
from benchmarks.tasks import ARGUMENTS
from celery_workhorse import Operator
from tests.support import wait_until

_QUEUES = (200, 2000)
_TASKS_A_SECOND, _SECONDS = 2, 10


def pause(postgres, folder, options):
    samples = Samples()
    with contextlib.ExitStack() as stack:
        rigs = {
            name: stack.enter_context(contextlib.closing(Rig(folder, postgres.create_database(name))))
            for name in ("paused", "none")
        }
        rig = rigs["paused"]
        deploys.fill(rig, "stored", options.backlog, 1)
        operator, began = Operator(rig.url), time.monotonic()
        operator.pause(task="stored")
        rows = [[f"`pause` with {options.backlog:,} such calls queued, s", time.monotonic() - began]]
        for name, one in rigs.items():
            deploys.start_old_worker(one, name, samples)
        deploys.compare_others(rigs, samples, options)
        rig.forget_starts()
        began = time.monotonic()
        operator.resume(task="stored")
        rows.append(["From `resume` to the first start, s", rig.starts(1)[0] - began])
        rows.append(
            ["The drain while the others are made ready, tasks/s", rig.drain_rate(options.backlog // 100)]
        )
    samples.print_medians()
    print_table(["", ""], [[name, f"{value:.3g}"] for name, value in rows])
    ratio = samples.ratio("others/s", "paused", "none")
    print_ratios([("other tasks' drain beside the paused calls, to none", ratio, (">=", 0.9))])


def many_queues(postgres, folder, options):
    samples = Samples()
    for count in _QUEUES:
        queues = ["celery", *(f"tenant-{number}" for number in range(1, count))]
        with contextlib.closing(Rig(folder, postgres.create_database(f"queues{count}"))) as rig:
            began = time.monotonic()
            with rig.working(f"--queues={','.join(queues)}") as worker:
                wait_until(lambda rig=rig: rig.count("workers_view"))
                samples.add("s to start", f"{count:,} queues", time.monotonic() - began)
                task, main = rig.app().signature("work"), psutil.Process(worker.pid)
                groups = {"worker": [main, *main.children()], "server": postgres.postmaster.children()}
                before = {name: cpu_seconds(group) for name, group in groups.items()}
                for number in range(_TASKS_A_SECOND * _SECONDS):
                    task.apply_async(kwargs=ARGUMENTS, queue=queues[number * 7 % count])
                    time.sleep(1 / _TASKS_A_SECOND)
                done = len(rig.starts(_TASKS_A_SECOND * _SECONDS))
                for name, group in groups.items():
                    spent = cpu_seconds(group) - before[name]
                    samples.add(f"{name}'s CPU for each task, ms", f"{count:,} queues", 1000 * spent / done)
    samples.print_medians()
