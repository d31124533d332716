"""What unique tasks and limits cost, and how soon and how fairly a limit's slots are used."""

import contextlib
import itertools
import statistics
import time

from benchmarks.contract import TASKS, TURNS
from benchmarks.report import Samples, print_ratios, print_table
from benchmarks.rig import Rig, rate
from benchmarks.tasks import RATE

_PLAIN, _DELAY = "plain", "`delay()`/s"
_DRAINS = {"drain/s, late ack": True, "drain/s, early ack": False}
_DRAINED = 3000
_MANY = 100_000
# The task and the number of its keys.
_BACKLOGS = {
    _PLAIN: ("work", 1),
    "a limit with 10 keys": ("limited", 10),
    f"a limit with {_MANY:,} keys": ("limited", _MANY),
    "`Ordered` with 1,000 keys": ("ordered", 1000),
}
_HOLD_SECONDS = 0.05
_RATE_SECONDS = 15


def cost(postgres, folder, options):
    samples, rounds = Samples(), options.rounds
    with contextlib.ExitStack() as stack:

        def new_rig(name):
            return stack.enter_context(
                contextlib.closing(Rig(folder, postgres.create_database(name), bench_flow=True))
            )

        rig, names = new_rig("publish"), {_PLAIN: "work", "unique": "unique", "limited": "limited"}
        for _ in range(rounds):
            rates = rig.measure("delay_rates_with_new_keys", list(names.values()), TURNS // 2, TASKS)
            for name, column in zip(names, rates, strict=True):
                samples.add(_DELAY, name, statistics.median(column))

        rigs = {name: new_rig(f"drain{n}") for n, name in enumerate(_BACKLOGS)}
        # A worker drains a little more than is timed, so each gets twice as many.
        needed = 2 * _DRAINED * rounds * len(_DRAINS)
        for rig, (task, keys) in zip(rigs.values(), _BACKLOGS.values(), strict=True):
            rig.measure("send_many", task, max(needed, keys), keys)
        for number, (measure, late) in itertools.product(range(rounds), _DRAINS.items()):
            for name in list(rigs)[:: -1 if number % 2 else 1]:
                with rigs[name].working(task_acks_late=late):
                    samples.add(measure, name, rigs[name].drain_rate(_DRAINED))
                # The killed worker's tasks would be the next one's dead letters.
                rigs[name].query("DELETE FROM workhorse.message WHERE consumer IS NOT NULL")
    samples.print_medians()
    print_ratios(
        [
            ("`delay()` with `Unique`, to without", samples.ratio(_DELAY, "unique", _PLAIN), (">=", 0.8)),
            ("`delay()` with a limit, to without", samples.ratio(_DELAY, "limited", _PLAIN), None),
            *(
                (f"{measure}, under {name}", samples.ratio(measure, name, _PLAIN), (">=", 0.6))
                for measure in _DRAINS
                for name in list(rigs)[1:]
            ),
        ]
    )


def fairness(postgres, folder, options):
    rows = []
    # No figure here can owe anything to the poll.
    settings = {"bench_flow": True, "broker_transport_options": {"poll_seconds": 600}}
    rig = Rig(folder, postgres.create_database("slots"), **settings)
    with contextlib.closing(rig), rig.working(), rig.working():
        rig.measure("send_many", "one_at_a_time", 200, 1, {"seconds": _HOLD_SECONDS}, "tenant")
        gaps = [1000 * (b - a - _HOLD_SECONDS) for a, b in itertools.pairwise(rig.starts(200))]
        rows.append(["From a task's end to the next start in its slot, median ms", statistics.median(gaps)])
        rows.append(["The same, longest", max(gaps)])

        rig.forget_starts()
        rig.measure("send_many", "rated", RATE * _RATE_SECONDS, 1)
        starts = rig.starts(RATE * _RATE_SECONDS)
        # From a start to the one that takes its slot in the last period.
        rows.append([f"Share of `Rate({RATE})` that a backlog uses", rate(starts[RATE - 1 :: RATE])])
        shortest = min(b - a for a, b in zip(starts, starts[RATE:], strict=False))
        rows.append([f"Shortest time for {RATE + 1} starts under it, s", shortest])

    with contextlib.closing(Rig(folder, postgres.create_database("tenants"), **settings)) as rig:
        # The first of these keeps its tenant's slot for the rest of the run.
        rig.measure("send_many", "one_at_a_time", _MANY, 1, {"seconds": 3600}, "tenant")
        rig.measure("send_many", "one_at_a_time", 1, 1, {"seconds": 0}, "tenant", 1)
        with rig.working():
            ready_at = time.monotonic()
            waited = max(0, rig.starts(2)[-1] - ready_at)
            rows.append(
                [f"Wait of a task behind another tenant's {_MANY:,}, from a worker's start, s", waited]
            )
            waits = []
            for number in range(options.rounds):
                sent_at = rig.measure("send_many", "one_at_a_time", 1, 1, {"seconds": 0}, "tenant", 1)
                waits.append(rig.starts(number + 3)[-1] - sent_at)
            rows.append(["The same for a new task, from its `delay()`, longest, s", max(waits)])
    print_table(["", ""], [[name, f"{value:.3g}"] for name, value in rows])
