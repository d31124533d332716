"""Where the time of a publish, a drained task, a round trip and a chord goes."""

import contextlib
import statistics

import psutil

from benchmarks import peers, servers
from benchmarks.report import Samples
from benchmarks.rig import Rig, rate

_TASKS = 5000
_KEYS = 1000
_TRIPS = 300

_DELAYS = {
    "nowhere": "Celery alone",
    "bare": "with one `INSERT` into a table with no index",
    "queue": "in full",
}


def cpu_seconds(processes):
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def _drain(samples, name, rig, server, task="work", *arguments, **settings):
    if task in ("limited", "ordered"):
        rig.measure("send_many", task, _TASKS, _KEYS)
    else:
        rig.measure("delay_rate", _TASKS, task)
    with rig.working(*arguments, **settings) as worker:
        rig.starts(200)
        main = psutil.Process(worker.pid)
        groups = {"main process": [main], "children": main.children(), "server": server()}
        before, started = {part: cpu_seconds(group) for part, group in groups.items()}, rig.started
        starts = rig.starts(_TASKS)
        count = len(starts) - started
        samples.add("in all, microseconds", name, 1e6 / rate(starts[started:]))
        for part, group in groups.items():
            samples.add(f"{part}, microseconds", name, 1e6 * (cpu_seconds(group) - before[part]) / count)


def _waits(samples, name, rig):
    with rig.working():
        trips = rig.measure("round_trip_parts", _TRIPS)
        steps = [
            (published - began, start - published, done - start)
            for (began, published, done), start in zip(trips, rig.starts(_TRIPS), strict=True)
        ]
        began, published, done = rig.measure("chord_parts", 200)
        starts = rig.starts()[-200:]
    titles = ("round trip: `delay()`", "then to the start", "then to the result")
    for title, column in zip(titles, zip(*steps, strict=True), strict=True):
        samples.add(f"{title}, ms", name, 1000 * statistics.median(column))
    samples.add("chord: `delay()`, ms", name, 1000 * (published - began))
    samples.add("first to last member, ms", name, 1000 * (starts[-1] - starts[0]))
    samples.add("in all, ms", name, 1000 * (done - began))


def profile(postgres, folder, options):
    delays, drains, waits = Samples(), Samples(), Samples()
    postmaster = postgres.postmaster

    def redis_server():
        return [child for child in psutil.Process().children() if child.name() == "redis-server"]

    with contextlib.ExitStack() as stack:
        producer, ours, redis, floor = (
            stack.enter_context(contextlib.closing(rig))
            for rig in (
                Rig(folder, postgres.create_database("delay")),
                Rig(folder, postgres.create_database("drain"), bench_release=1, bench_flow=True),
                Rig(folder, stack.enter_context(servers.redis(folder))),
                peers.floor_rig(folder),
            )
        )
        for _ in range(options.rounds):
            for kind, name in _DELAYS.items():
                delays.add("microseconds of one `delay()`", name, producer.measure("delay_us", kind, 2000))
            _drain(drains, "no broker", floor, list)
            _drain(drains, "late ack", ours, postmaster.children)
            _drain(drains, "with a contract", ours, postmaster.children, "checked")
            _drain(drains, "Celery's defaults", ours, postmaster.children, "stored", task_acks_late=False)
            # What the wait for the disk costs: with this switch, a crash could run a task twice.
            unsafe = {"task_acks_late": False, "bench_without": "durable marks"}
            _drain(drains, "defaults, marks not on disk", ours, postmaster.children, "stored", **unsafe)
            _drain(drains, "a limit", ours, postmaster.children, "limited")
            _drain(drains, "`Ordered`", ours, postmaster.children, "ordered")
            _drain(drains, "Redis, defaults", redis, redis_server, "stored", task_acks_late=False)
            _drain(drains, "Redis, late ack", redis, redis_server)
            slow = ("slow", "--concurrency=8")
            _drain(drains, "10 ms, `-c 8`", ours, postmaster.children, *slow, task_acks_late=False)
            _drain(drains, "10 ms, marks not on disk", ours, postmaster.children, *slow, **unsafe)
            _drain(drains, "Redis, 10 ms", redis, redis_server, *slow, task_acks_late=False)
            _waits(waits, peers.OURS, ours)
            _waits(waits, peers.REDIS, redis)
    for samples in (delays, drains, waits):
        samples.print_medians()
