"""Loaded into Celery's suite: opens its Redis-only gates, picks one shard, and records the outcomes."""

import json
import os

import pytest
from celery.app.backends import BACKEND_ALIASES
from celery.backends.base import BaseKeyValueStoreBackend

from tests.celery_suite.exceptions import EXCEPTIONS

# The gates ask whether the backend's URL starts with "redis". The backend never sees the "alias+".
ALIAS = "redis-gates-open"
BACKEND_ALIASES[ALIAS] = "celery_workhorse.plugin:Backend"


class _AdmitsAll(type):
    def __instancecheck__(cls, instance):
        return True


class AnyBackend(BaseKeyValueStoreBackend, metaclass=_AdmitsAll):
    """Three more gates ask whether the backend is a key-value store, as Redis is."""


def pytest_addoption(parser):
    parser.addoption("--shard", default="0/1")
    parser.addoption("--outcomes", default=os.devnull)


def name_of(node_id):
    return node_id.removeprefix("t/integration/")


def pytest_collection_modifyitems(config, items):
    shard, shards = map(int, config.getoption("shard").split("/"))
    items[:] = items[shard::shards]
    for item in items:
        item.module.BaseKeyValueStoreBackend = AnyBackend
        if reason := EXCEPTIONS.get(name_of(item.nodeid)):
            # Strict: an exception that is no longer needed fails the run.
            item.add_marker(pytest.mark.xfail(reason=reason, strict=True))


def pytest_terminal_summary(terminalreporter, config):
    kinds = ("passed", "failed", "error", "skipped", "xfailed", "xpassed", "rerun")
    outcomes = {
        kind: sorted({name_of(report.nodeid) for report in terminalreporter.stats.get(kind, ())})
        for kind in kinds
    }
    with open(config.getoption("outcomes"), "w") as file:
        json.dump(outcomes, file)
