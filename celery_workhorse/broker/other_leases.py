"""Decides when another consumer's lease has run out, by this process's own clock as well as the server's.

The server's clock can step, and after an outage every lease looks overdue. So a lease is taken back only once
this process has seen it go without a renewal for longer than a live holder would.
"""

import math
from collections.abc import Sequence

from celery_workhorse.db.leases import SeenLease

# A holder renews this often at least, however long its lease.
LONGEST_RENEWAL_SECONDS = 10.0

# So many pauses between renewals must pass with none, before the server's clock is believed.
_MISSED_RENEWALS = 1.5


def renewal_seconds(lease_seconds: float) -> float:
    return min(lease_seconds / 3, LONGEST_RENEWAL_SECONDS)


class OtherLeases:
    def __init__(self) -> None:
        # When each lease was first seen with its latest renewal.
        self._seen_at: dict[tuple[str, str], float] = {}

    def forget(self) -> None:
        """After trouble that may have cut the others off too, they get time to return."""
        self._seen_at = {}

    def update(self, leases: Sequence[SeenLease], now: float) -> tuple[list[SeenLease], float]:
        """Those that have run out, and when to look again for the next."""
        before, self._seen_at = self._seen_at, {}
        run_out, next_at = [], math.inf
        for lease in leases:
            seen_at = self._seen_at[lease.id, lease.renewal] = before.get((lease.id, lease.renewal), now)
            missed_at = seen_at + _MISSED_RENEWALS * renewal_seconds(lease.seconds)
            # The first holds whatever the server's clock says, which may have stepped back.
            at = min(seen_at + lease.seconds, max(missed_at, now + lease.expires_in))
            if at <= now:
                run_out.append(lease)
            else:
                next_at = min(next_at, at)
        return run_out, next_at
