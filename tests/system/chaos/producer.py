"""The load of a chaos run: plain tasks of each kind, chains and chords."""

import random
import time
import uuid

from celery import chain, chord, group
from celery.result import GroupResult
from kombu.exceptions import OperationalError

from celery_workhorse.db.errors import ConnectionLost
from tests.system.chaos.tasks import TIMED_QUEUE

_CHORDS_PER_ROUND = 2
_MEMBERS = 10
# The shares of a round's tasks. A credit and an export open a connection, so there are few.
_KINDS = {
    "late": 28,
    "early": 28,
    "ordered": 10,
    "credit": 5,
    "limited": 10,
    "early and limited": 5,
    "unique": 10,
    "export": 2,
    "countdown": 2,
}
CHECKPOINTING = ("export", "countdown")
_SHARE_IN_CHAINS = 0.15
# The shares of the tasks that take so many seconds. The longest outlasts a lease.
_LENGTHS = {0: 9894, 0.1: 100, 2: 5, 8: 1}
# Those with checkpoints take longer, so that faults find them under way.
_LONGER = {0: 60, 0.25: 38, 2: 2}
_FOR_EVER = 10**6


class Producer:
    """A call is accepted when it returns. One that raises is made again, under new ids."""

    def __init__(self, app, seed):
        self._app = app
        self._random = random.Random(seed)
        # The name and the value of every task that was signed, by its id.
        self.signed = {}
        self.accepted = set()
        self.chains = []
        # The ids of each call that raised, which may have been written all the same.
        self.refused = []
        self.duplicates = 0

    def send_round(self, count):
        """Half of the tasks at once, so that every prefetch is full when the fault lands; half one by one."""
        goal = len(self.accepted) + count
        self._insist(lambda: group([self._task() for _ in range(count // 2)]))
        self._insist(lambda: self._task("hangs").set(queue=TIMED_QUEUE))
        for _ in range(_CHORDS_PER_ROUND):
            self._insist(self._chord)
        while (left := goal - len(self.accepted)) > 0:
            if left >= 3 and self._random.random() < _SHARE_IN_CHAINS:
                self.chains.append(self._insist(lambda: chain(self._task(), self._task(), self._task())))
            else:
                self._insist(self._task)

    def _task(self, name=None):
        name = name or self._random.choices(list(_KINDS), list(_KINDS.values()))[0]
        value, task_id = self._random.randrange(1000), str(uuid.uuid4())
        if name == "unique":
            # Few keys, so that many calls are repeats.
            value %= 20
        elif name == "ordered":
            value %= 50
        self.signed[task_id] = name, value
        self._call.append(task_id)
        lengths = {_FOR_EVER: 1} if name == "hangs" else _LONGER if name in CHECKPOINTING else _LENGTHS
        (seconds,) = self._random.choices(list(lengths), list(lengths.values()))
        return self._app.tasks[name].si(value, seconds).set(task_id=task_id)

    def _chord(self):
        members = [self._task("late") for _ in range(_MEMBERS)]
        return chord(members, self._task("late"))

    def _insist(self, sign):
        """Returns the ids of the call that was accepted."""
        give_up_at = time.monotonic() + 300
        while True:
            self._call = []
            try:
                result = sign().delay()
            except (OperationalError, ConnectionLost):
                if time.monotonic() > give_up_at:
                    raise
                self.refused.append(self._call)
                time.sleep(0.2)
            else:
                if getattr(result, "duplicate", False) and result.id not in self._call:
                    self.duplicates += 1
                    return []
                if isinstance(result, GroupResult):
                    # A repeat in a group has the id of its first call.
                    members = {member.id for member in result.results}
                    self.duplicates += len(set(self._call) - members)
                    self._call = [task_id for task_id in self._call if task_id in members]
                self.accepted.update(self._call)
                return self._call
