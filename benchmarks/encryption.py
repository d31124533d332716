"""What encryption costs beyond a contract, for one short secret, and how that grows with a value's size."""

import contextlib

from benchmarks import contract
from benchmarks.report import Samples, print_ratios
from benchmarks.rig import Rig
from celery_workhorse.encryption.keyring import new_key

_PLAIN, _ENCRYPTED = "with a contract", "with encryption"

# Each size, with how often it is sent.
_SIZES = {"100 KB": (10**5, 30), "1 MB": (10**6, 10), "10 MB": (10**7, 5)}


def cost(postgres, folder, options):
    keys = [new_key()]
    settings = {"bench_release": 1, "workhorse_encryption_keys": keys}
    rates, times = Samples(), Samples()
    with contextlib.closing(Rig(folder, postgres.create_database("encryption"), **settings)) as rig:
        for _ in range(options.rounds):
            delays = rig.measure("delay_rates_with_and_without", keys, contract.TURNS, contract.TASKS)
            contract.drain_in_turns(rig, rates, (_PLAIN, _ENCRYPTED), delays)
        with rig.working():
            for _ in range(options.rounds):
                for name, setting in ((_PLAIN, None), (_ENCRYPTED, keys)):
                    rig.settings["workhorse_encryption_keys"] = setting
                    for label, (size, count) in _SIZES.items():
                        times.add(
                            f"{label}, ms", name, rig.measure("payload_ms", size, count, "secret_length")
                        )
    contract.print_cost(rates, _PLAIN, _ENCRYPTED, 0.95)
    times.print_medians()
    print_ratios(
        [
            *(
                (
                    f"round trip of {label} {_ENCRYPTED}, to without",
                    times.ratio(f"{label}, ms", _ENCRYPTED, _PLAIN),
                    None,
                )
                for label in _SIZES
            ),
            (
                "encrypted round trip of 10 MB, to 1 MB",
                times.ratio("10 MB, ms", _ENCRYPTED, _ENCRYPTED, "1 MB, ms"),
                ("<=", 12),
            ),
        ]
    )
