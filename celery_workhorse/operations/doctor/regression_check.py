"""The check for a release that has made a task worse."""

from collections.abc import Iterator

from celery_workhorse.db.database import Database
from celery_workhorse.operations.doctor.findings import Finding
from celery_workhorse.operations.stats.regressions import regressions
from celery_workhorse.operations.text import command


def worse_under_newest(database: Database) -> Iterator[Finding]:
    for one in regressions(database):
        task, release = f"--task={one.task}", f"--release={one.release}"
        cure = (
            f"Compare them with {command('stats', task, '--by=release')}, and fix or roll back the release."
        )
        if one.is_of_failures:
            cure += (
                f" {command('dead', 'list', task, release)} has the errors, and "
                f"{command('dead', 'redrive', task, release)} sends those calls again."
            )
        yield Finding("regression", one.in_words, cure)
