"""Shares one comparison of releases between requests, since it reads the totals of every task."""

import time

import flask

from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.stats.regressions import Regression, regressions

# It is kept for so many times as long as it took, which bounds the load however many people and scrapers ask.
_TIMES_AS_LONG = 30
_LONGEST_SECONDS = 60


def read(admin: Admin) -> list[Regression]:
    found: list[Regression]
    found, kept_until = flask.current_app.extensions.get(__name__, ([], 0.0))
    if (began := time.monotonic()) >= kept_until:
        found = regressions(admin.database)
        now = time.monotonic()
        kept_until = now + min((now - began) * _TIMES_AS_LONG, _LONGEST_SECONDS)
        flask.current_app.extensions[__name__] = found, kept_until
    return found
