"""The same work on each broker, in turns."""

import contextlib

from benchmarks import network, servers
from benchmarks.report import Samples, print_ratios
from benchmarks.rig import Rig

OURS, FLOOR = "workhorse", "No broker"
REDIS, DURABLE_REDIS, RABBITMQ, PGMQ = "Redis", "Redis, fsync always", "RabbitMQ", "PGMQ"

DELAY, DRAIN, DEFAULTS = "`delay()`/s", "drain/s, late ack, no results", "drain/s, Celery's defaults"
DEEP = "the same, prefetch multiplier 32"
WIDE, SLOW, WAL = "defaults with `-c 8`", "the same, tasks of 10 ms", "WAL of a task, KB"
TRIP, CHORD, GROUP, BATCH = (
    "`delay().get()`, ms",
    "chord of 200, ms",
    "group of 1,000, tasks/s",
    "`Producer.batch`, tasks/s",
)

_TASKS = 3000

_NO_BACKEND = {"result_backend": None, "worker_enable_remote_control": False}

_PANELS = {
    DEFAULTS: "Tasks a second with Celery's defaults (more is better)",
    DRAIN: "Late ack, no results (more is better)",
    DELAY: "delay() calls a second (more is better)",
    TRIP: "delay().get(), in ms (less is better)",
    CHORD: "A chord of 200, in ms (less is better)",
    GROUP: "A group, enqueued/s (more is better)",
}


def floor_rig(folder):
    options = {"file": str(folder / "floor")}
    transport = {"broker_transport": "benchmarks.floor:Transport", "broker_transport_options": options}
    return Rig(folder, "localhost", **transport, **_NO_BACKEND)


def _rigs(stack, postgres, folder):
    def started(server):
        return stack.enter_context(server)

    durable = ("--appendonly", "yes", "--appendfsync", "always")
    rigs = {
        OURS: Rig(folder, postgres.create_database("plain")),
        REDIS: Rig(folder, started(servers.redis(folder))),
        DURABLE_REDIS: Rig(folder, started(servers.redis(folder, *durable))),
        RABBITMQ: Rig(folder, started(servers.rabbitmq(folder)), result_backend="rpc://"),
        PGMQ: Rig(
            folder, servers.pgmq(postgres), broker_transport_options={"init_extension": False}, **_NO_BACKEND
        ),
        FLOOR: floor_rig(folder),
    }
    return {name: started(contextlib.closing(rig)) for name, rig in rigs.items()}


def _turn(samples, name, rig, tasks):
    samples.add(DELAY, name, rig.measure("delay_rate", tasks))
    with rig.working():
        samples.add(DRAIN, name, rig.drain_rate(tasks))
        if name in (OURS, REDIS, DURABLE_REDIS, RABBITMQ):
            samples.add(TRIP, name, rig.measure("round_trip_ms", tasks // 10))
        if name in (OURS, REDIS, DURABLE_REDIS):
            samples.add(CHORD, name, rig.measure("chord_ms", 200, 3))
    if name in (OURS, REDIS, DURABLE_REDIS):
        before = rig.query(servers.WAL_BYTES)[0][0] if name == OURS else 0
        rig.measure("delay_rate", tasks, "stored")
        with rig.working(task_acks_late=False):
            samples.add(DEFAULTS, name, rig.drain_rate(tasks))
        if name == OURS:
            samples.add(WAL, name, (rig.query(servers.WAL_BYTES)[0][0] - before) / tasks / 1000)
    if name in (OURS, REDIS):
        for measure, task in ((WIDE, "stored"), (SLOW, "slow")):
            rig.measure("send_many", task, tasks, 1)
            with rig.working("--concurrency=8", task_acks_late=False):
                samples.add(measure, name, rig.drain_rate(tasks))
        rig.measure("delay_rate", tasks)
        with rig.working(worker_prefetch_multiplier=32):
            samples.add(DEEP, name, rig.drain_rate(tasks))
        samples.add(GROUP, name, rig.measure("group_rate", 1000, 3))
        samples.add(BATCH, name, rig.measure("batch_rate", 1000, 3))


def _race(rigs, rounds, tasks):
    samples = Samples()
    for number in range(rounds):
        # Back and forth, so that no peer always follows the same one.
        for name in list(rigs)[:: -1 if number % 2 else 1]:
            _turn(samples, name, rigs[name], tasks)
    samples.print_medians()
    return samples


def compare_over_network(postgres, folder, options):
    with contextlib.ExitStack() as stack:
        started = stack.enter_context
        urls = {
            OURS: postgres.create_database("far"),
            REDIS: started(servers.redis(folder)),
            RABBITMQ: started(servers.rabbitmq(folder)),
        }
        rigs = {}
        for name, url in urls.items():
            settings = {"result_backend": "rpc://"} if name == RABBITMQ else {}
            rig = Rig(folder, started(network.delayed(url, folder)), **settings)
            rigs[name] = started(contextlib.closing(rig))
        ratio = _race(rigs, options.rounds, _TASKS // 3).ratio
    print_ratios(
        [
            *(
                (f"{what}, to Redis", ratio(what, OURS, REDIS), None)
                for what in (DEFAULTS, DRAIN, DELAY, TRIP, CHORD)
            ),
            *((f"{what}, to RabbitMQ", ratio(what, OURS, RABBITMQ), None) for what in (DRAIN, DELAY, TRIP)),
        ]
    )


def compare(postgres, folder, options):
    with contextlib.ExitStack() as stack:
        samples = _race(_rigs(stack, postgres, folder), options.rounds, _TASKS)
    ratio = samples.ratio
    print_ratios(
        [
            ("drain with Celery's defaults, to Redis", ratio(DEFAULTS, OURS, REDIS), (">=", 1.2)),
            ("the same with `-c 8`", ratio(WIDE, OURS, REDIS), (">=", 1.4)),
            ("the same with tasks of 10 ms", ratio(SLOW, OURS, REDIS), (">=", 1)),
            ("drain, to Redis", ratio(DRAIN, OURS, REDIS), (">=", 2)),
            ("drain with a prefetch multiplier of 32, to Redis", ratio(DEEP, OURS, REDIS), (">=", 3)),
            (
                "drain with Celery's defaults, to Redis with fsync always",
                ratio(DEFAULTS, OURS, DURABLE_REDIS),
                None,
            ),
            ("drain, to RabbitMQ", ratio(DRAIN, OURS, RABBITMQ), None),
            ("drain, to PGMQ", ratio(DRAIN, OURS, PGMQ), None),
            ("`delay()`, to Redis with fsync always", ratio(DELAY, OURS, DURABLE_REDIS), (">=", 1.4)),
            ("`delay()`, to PGMQ", ratio(DELAY, OURS, PGMQ), None),
            ("`delay()`, to Redis", ratio(DELAY, OURS, REDIS), (">=", 0.8)),
            ("`delay()`, to RabbitMQ", ratio(DELAY, OURS, RABBITMQ), None),
            ("round trip's time, to Redis", ratio(TRIP, OURS, REDIS), ("<=", 1.1)),
            ("chord's time, to Redis", ratio(CHORD, OURS, REDIS), ("<=", 0.9)),
            ("group, to the group on Redis", ratio(GROUP, OURS, REDIS), (">=", 1)),
            ("`Producer.batch`, to the group on Redis", ratio(BATCH, OURS, REDIS, GROUP), (">=", 1)),
        ]
    )
    if options.plot:
        samples.plot(options.plot, _PANELS, OURS)
