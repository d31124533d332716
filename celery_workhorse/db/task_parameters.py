"""Each task's parameters, as the worker that started last has them. The deploy gate compares with these."""

from collections.abc import Mapping

from celery_workhorse.db.connection import Runner

# A name is an index entry, whose size is limited.
_LONGEST_NAME = 500

# In the order of the key, so that workers which start together cannot deadlock.
_RECORD = """
INSERT INTO workhorse.task_parameters AS stored
SELECT * FROM unnest($1::text[], $2::text[]) given (task, parameters) ORDER BY task
ON CONFLICT (task) DO UPDATE SET parameters = excluded.parameters
WHERE stored.parameters <> excluded.parameters
"""


def record(runner: Runner, parameters: Mapping[str, str]) -> None:
    names = [name for name in parameters if len(name) <= _LONGEST_NAME and name.isprintable()]
    runner.run(_RECORD, names, [parameters[name] for name in names])


def read_all(runner: Runner) -> dict[str, str]:
    return {row[0]: row[1] for row in runner.run("SELECT task, parameters FROM workhorse.task_parameters")}
