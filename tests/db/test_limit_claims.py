"""The statement that claims under limits, on generated backlogs whose keys overlap."""

import random
import uuid
from collections import Counter

import pytest

from celery_workhorse.db import claims, leases, limits, publishing, routing
from celery_workhorse.db.connection import Statement
from celery_workhorse.db.database import Database

# The last is a limit that no live worker has, so it does not apply.
_TENANT, _CUSTOMER, _ALL, _GONE = (letter * limits.ID_LENGTH for letter in "abcd")

_CLAIM = """
SELECT claimed.*
FROM workhorse.pick_limited('q', $2, $3, false, false), workhorse.claim($1, 'q', all_picked) claimed
"""


def fill(database, chance, count):
    """Returns each message's keys and priority."""
    tenants = chance.choice([2, 10, 150])
    messages = []
    for _ in range(count):
        keys = [f"{_TENANT}{chance.randrange(tenants)}", f"{_CUSTOMER}{chance.randrange(5)}", _ALL, _GONE]
        keys = [keys[0], *(key for key in keys[1:] if chance.random() < 0.3)]
        priority = chance.choice([0, 0, 0, 5])
        messages.append(
            publishing.Outgoing(
                "", "q", priority, None, "t", str(uuid.uuid4()), None, "{}", b"x" * 10, " ".join(keys)
            )
        )
    publishing.publish_many(database, messages, wake=None)
    rows = database.run("SELECT id, limit_keys, priority FROM workhorse.message ORDER BY id")
    return {number: (tuple(keys.split()), priority) for number, keys, priority in rows}


def start_worker(database, slots):
    holder = str(uuid.uuid4())
    routing.declare_queue(database, "q", None, None)
    leases.register(database, holder, "worker", ["q"], {}, 3600, ())
    declared = [limits.Limit(limit, limit, count, None) for limit, count in slots.items()]
    limits.declare(database, holder, declared, 0, wake=False)
    return holder


@pytest.mark.parametrize("seed", range(12))
def test_no_limit_is_passed_no_slot_is_left_unused_and_each_backlog_keeps_its_order(database_url, seed):
    database, chance = Database.at(database_url), random.Random(seed)
    slots = {limit: chance.choice([1, 3, 1000]) for limit in (_TENANT, _CUSTOMER, _ALL)}
    holder = start_worker(database, slots)
    waiting, running = fill(database, chance, 200), {}

    def used():
        return Counter(key for keys, _ in running.values() for key in keys if key != _GONE)

    def free(key):
        return slots[key[: limits.ID_LENGTH]] - used()[key]

    while waiting:
        # A claim may only park or wake backlogs, and the worker then claims again.
        while database.run("SELECT has_limited OR must_sweep FROM workhorse.peek('{q}', NULL)")[0][0]:
            limit, max_bytes = chance.choice([1, 4, 30]), chance.choice([25, 10**6])
            claimed = claims.claim(database, Statement(_CLAIM, (holder, limit, max_bytes)))
            assert len(claimed) <= min(limit, max_bytes // 10 + 1)
            for row in sorted(claimed):
                assert row.id == next(number for number, alike in waiting.items() if alike == waiting[row.id])
                running[row.id] = waiting.pop(row.id)
                assert set(row.slot_keys) == set(running[row.id][0]) - {_GONE}
            assert all(free(key) >= 0 for key in used())
        assert dict(database.run("SELECT key, used FROM workhorse.limit_use")) == used()
        assert all(any(key != _GONE and free(key) == 0 for key in keys) for keys, _ in waiting.values())
        for number in (
            chance.sample(sorted(running), chance.randint(1, len(running))) if waiting else list(running)
        ):
            database.run("DELETE FROM workhorse.message WHERE id = $1", number)
            del running[number]
    assert claims.claim_limited(database, claims.limited(holder, "q", 1)) == []
    for table in ("limit_slot", "limit_use", "limit_backlog"):
        assert database.run(f"SELECT * FROM workhorse.{table}") == []


def test_a_claim_empties_the_backlogs_of_one_priority_before_it_takes_from_the_next(database_url):
    database = Database.at(database_url)
    holder = start_worker(database, {_TENANT: 1000})
    backlogs = [("one", 5, 1), ("many", 5, 8), ("other", 5, 1), ("later", 0, 10)]
    messages = [
        publishing.Outgoing("", "q", priority, None, "t", None, None, "{}", b"", _TENANT + name)
        for name, priority, count in backlogs
        for _ in range(count)
    ]
    publishing.publish_many(database, messages, wake=None)
    claimed = claims.claim_limited(database, claims.limited(holder, "q", 11))
    assert Counter(row.priority for row in claimed) == {5: 10, 0: 1}
