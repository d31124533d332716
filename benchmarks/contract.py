"""What a contract costs. A machine drifts by more, so the two tasks take short turns in one process."""

import contextlib
import statistics

from benchmarks.report import Samples, print_ratios
from benchmarks.rig import Rig, rate

_PLAIN, _CHECKED = "plain", "with a contract"
_DELAY, _DRAIN = "`delay()`/s", "drain/s"

_TURNS = 20
_TASKS = 300
# More than the prefetch, within which two turns can overlap.
_MARGIN = 10


def cost(postgres, folder, options):
    samples = Samples()
    with contextlib.closing(Rig(folder, postgres.create_database("contract"), bench_release=1)) as rig:
        for _ in range(options.rounds):
            delays = rig.measure("delay_rates_in_turns", ("work", "checked"), _TURNS, _TASKS)
            with rig.working():
                starts = rig.starts(2 * _TURNS * _TASKS)
            drains = [
                rate(starts[at + _MARGIN : at + _TASKS - _MARGIN]) for at in range(0, len(starts), _TASKS)
            ]
            for place, name in enumerate((_PLAIN, _CHECKED)):
                samples.add(_DELAY, name, statistics.harmonic_mean(delays[place]))
                samples.add(_DRAIN, name, statistics.harmonic_mean(drains[place::2]))
    samples.print_medians()
    print_ratios(
        (f"{what} with a contract, to without", samples.ratio(measure, _CHECKED, _PLAIN), (">=", 0.9))
        for what, measure in (("`delay()`", _DELAY), ("drain", _DRAIN))
    )
