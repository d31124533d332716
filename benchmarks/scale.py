"""Whether the cost of one item holds as backlogs, chords, payloads and crowds grow."""

import contextlib

import psutil

from benchmarks.report import Samples, print_ratios
from benchmarks.rig import Rig

_BACKLOG = 1_000_000
_TASKS = 10_000

# Copies the newest message, with a new task id each time.
_CLONE = """
INSERT INTO workhorse.message (queue, priority, due_at, task, task_id, envelope, body)
SELECT queue, %s, now() + %s::interval, task, new_id, replace(envelope, task_id, new_id), body
FROM (SELECT * FROM workhorse.message ORDER BY id DESC LIMIT 1) newest,
     (SELECT gen_random_uuid()::text AS new_id FROM generate_series(1, %s)) copies
"""


def fill(rig, count, *, task="work", priority=0, delay=None):
    rig.measure("delay_rate", 2, task)
    rig.query(_CLONE, priority, delay, count)


def backlog(postgres, folder, options):
    samples = Samples()
    with contextlib.ExitStack() as stack:
        rigs = {
            name: stack.enter_context(contextlib.closing(Rig(folder, postgres.create_database(name))))
            for name in ("none", "ready", "delayed")
        }
        fill(rigs["ready"], _BACKLOG)
        fill(rigs["delayed"], _BACKLOG, priority=9, delay="1 day")
        # Loading a gigabyte at once leaves the server work that a backlog of hours would not.
        for rig in (rigs["ready"], rigs["delayed"]):
            rig.query("VACUUM ANALYZE")
        rigs["none"].query("CHECKPOINT")
        for _ in range(options.rounds):
            for name, rig in rigs.items():
                fill(rig, _TASKS)
                with rig.working() as worker:
                    samples.add("drain/s", name, rig.drain_rate(_TASKS))
                    samples.add(
                        "worker's memory, MB", name, psutil.Process(worker.pid).memory_info().rss / 1e6
                    )
        for name in rigs:
            Rig(folder, postgres.url()).query(f"DROP DATABASE {name} WITH (FORCE)")
    samples.print_medians()
    print_ratios(
        (f"{what} with a million {name} rows, to none", samples.ratio(measure, name, "none"), goal)
        for what, measure, goal in [
            ("drain", "drain/s", (">=", 0.8)),
            ("memory", "worker's memory, MB", ("<=", 1.05)),
        ]
        for name in ("ready", "delayed")
    )


def size(postgres, folder, options):
    samples = Samples()
    member, megabyte = "ms a member, chords of 1,000 and 10,000", "ms a megabyte, payloads of 100 KB and 1 MB"
    with contextlib.closing(Rig(folder, postgres.create_database("size"))) as rig, rig.working():
        for _ in range(options.rounds):
            for name, scale in (("smaller", 1), ("larger", 10)):
                samples.add(member, name, rig.measure("chord_ms", 1000 * scale, 1) / (1000 * scale))
                samples.add(megabyte, name, rig.measure("payload_ms", 100_000 * scale, 20) * 10 / scale)
    samples.print_medians()
    print_ratios(
        [
            (
                "a member of a chord of 10,000, to 1,000",
                samples.ratio(member, "larger", "smaller"),
                ("<=", 1.1),
            ),
            (
                "a byte of a 1 MB payload, to 100 KB",
                samples.ratio(megabyte, "larger", "smaller"),
                ("<=", 1.1),
            ),
        ]
    )


def crowd(postgres, folder, options):
    samples = Samples()
    url, measure = postgres.create_database("crowd"), "`delay()`/s of 32 producers"
    for number in range(options.rounds):
        for notify in (True, False)[:: -1 if number % 2 else 1]:
            rig = Rig(folder, url, broker_transport_options={"notify": notify})
            with contextlib.closing(rig):
                with rig.working():
                    samples.add(measure, f"notify {notify}", rig.measure("crowd_rate", 32, 3))
                rig.query("TRUNCATE workhorse.message")
    samples.print_medians()
    ratios = samples.ratio(measure, "notify True", "notify False")
    print_ratios([("32 producers with `notify`, to without", ratios, (">=", 0.9))])
