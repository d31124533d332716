"""What a contract costs. A machine drifts by more, so the two tasks take short turns in one process."""

import contextlib
import statistics

from benchmarks.report import Samples, print_ratios
from benchmarks.rig import Rig, rate

_PLAIN, _CHECKED = "plain", "with a contract"
_DELAY, _DRAIN = "`delay()`/s", "drain/s"

TURNS = 20
TASKS = 300
# More than the prefetch, within which two turns can overlap.
_MARGIN = 10


def cost(postgres, folder, options):
    samples = Samples()
    with contextlib.closing(Rig(folder, postgres.create_database("contract"), bench_release=1)) as rig:
        for _ in range(options.rounds):
            delays = rig.measure("delay_rates_in_turns", ("work", "checked"), TURNS, TASKS)
            drain_in_turns(rig, samples, (_PLAIN, _CHECKED), delays)
    print_cost(samples, _PLAIN, _CHECKED, 0.9)


def drain_in_turns(rig, samples, names, delays):
    """Drains what was published in turns at the rates ``delays``, and adds both rates of each kind."""
    with rig.working():
        starts = rig.starts(2 * TURNS * TASKS)
    drains = [rate(starts[at + _MARGIN : at + TASKS - _MARGIN]) for at in range(0, len(starts), TASKS)]
    for place, name in enumerate(names):
        samples.add(_DELAY, name, statistics.median(delays[place]))
        samples.add(_DRAIN, name, statistics.median(drains[place::2]))


def print_cost(samples, without, name, goal):
    samples.print_medians()
    print_ratios(
        (f"{what} {name}, to without", samples.ratio(measure, name, without), (">=", goal))
        for what, measure in (("`delay()`", _DELAY), ("drain", _DRAIN))
    )
