"""Groups and chords that run in the caller's process."""

import psycopg
import pytest
from celery import chain, chord, group, xmap

from celery_workhorse import ContractValidationError, Version

EAGER_CALLS = {
    "group": (lambda double: group(double.s(1), double.s(2)), [2, 4]),
    "generator": (lambda double: group(double.s(number) for number in (1, 2)), [2, 4]),
    "by name": (lambda double: group([double.app.signature("job", [1])]), [2]),
    "chord": (lambda double: chord([double.s(1), double.s(2)], double.s()), [2, 4, 2, 4]),
    "group in a chain": (lambda double: chain(double.s(1), group(double.s(), double.s())), [4, 4]),
    "chain in a group": (lambda double: group(double.s(1) | double.s(), double.s(1)), [4, 2]),
    "map": (lambda double: double.map([1, 2]), [2, 4]),
    "map by name": (lambda double: xmap(double.app.signature("job"), [1, 2], app=double.app), [2, 4]),
    "chunks": (lambda double: double.chunks([(1,), (2,)], 1).group(), [[2], [4]]),
}


def test_apply_never_connects_to_the_database(site, define, monkeypatch):
    @define(site.app(), Version(1))
    def double(value):
        return value * 2

    connections = []
    connect = psycopg.connect
    monkeypatch.setattr(
        psycopg, "connect", lambda *args, **kwargs: connections.append(1) or connect(*args, **kwargs)
    )
    for name, (signature, expected) in EAGER_CALLS.items():
        assert signature(double).apply().get() == expected, name
        assert not connections, name
    double.delay(1)
    assert connections


def test_an_eager_group_with_a_bad_member_runs_no_member(site, define):
    ran = []

    @define(site.app(), Version(1, payload={"properties": {"n": {"type": "integer"}}}))
    def job(n):
        ran.append(n)

    with pytest.raises(ContractValidationError):
        group(job.s(1), job.s("two")).apply()
    assert ran == []
