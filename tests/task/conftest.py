import pytest
from celery import Celery

from celery_workhorse import Contract, ContractTask


@pytest.fixture
def eager_app():
    with Celery("eager", broker="memory://", backend="cache+memory://") as app:
        app.conf.task_always_eager = True
        yield app


@pytest.fixture
def define():
    """``define(app, *versions)`` decorates a function as the task ``job``."""

    def decorator(app, *versions, name="job", contract_options=None, **options):
        contract = Contract(*versions, **(contract_options or {}))
        return app.task(name=name, base=ContractTask, contract=contract, shared=False, lazy=False, **options)

    return decorator
