"""What the default ``workhorse_sensitive_keys`` cost a ``delay()`` of a task without a contract."""

import contextlib
import statistics

from benchmarks import contract
from benchmarks.report import Samples, print_ratios
from benchmarks.rig import Rig
from benchmarks.tasks import ARGUMENTS

_OFF, _ON = "with no names", "with the default names"

_LINES = [{"sku": f"sku-{number}", "count": number, "price": 19.99} for number in range(20)]

# Each call's arguments, and its goal.
_CALLS = {
    "eight values": (ARGUMENTS, (">=", 0.95)),
    "20 nested objects": ({**ARGUMENTS, "note": _LINES}, (">=", 0.95)),
    "eight values and a secret": ({**ARGUMENTS, "token": "t" * 40}, None),
}


def cost(postgres, folder, options):
    samples = Samples()
    with contextlib.closing(Rig(folder, postgres.create_database("redaction"), bench_release=1)) as rig:
        for _ in range(options.rounds):
            for call, (arguments, _) in _CALLS.items():
                rates = rig.measure(
                    "delay_rates_with_and_without_names", arguments, contract.TURNS, contract.TASKS
                )
                for name, turns in zip((_OFF, _ON), rates, strict=True):
                    samples.add(f"`delay()`/s of {call}", name, statistics.median(turns))
    samples.print_medians()
    print_ratios(
        (f"`delay()` of {call} {_ON}, to without", samples.ratio(f"`delay()`/s of {call}", _ON, _OFF), goal)
        for call, (_, goal) in _CALLS.items()
    )
