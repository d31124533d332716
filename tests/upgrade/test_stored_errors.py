"""A stored failure names the module of its error, and the package's modules have moved."""

import contextlib
import json

import pytest

from tests.upgrade import workload
from tests.upgrade.deployment import Releases
from tests.upgrade.tasks import MODULE

pytestmark = pytest.mark.upgrade

# Each error that a task can get from a call of this package, with the module that the releases have it in.
ERRORS = {
    "ConfigurationError": "store.errors",
    "ConnectionLost": "store.errors",
    "SchemaError": "store.errors",
    "StatementError": "store.errors",
    "PolicyError": "store.contracts",
    "BatchLost": "transport.outbox",
    "ContractDefinitionError": "contracts.errors",
}

# In a new process, which has imported no more than an application does.
READ = """
import json
from tests.support.app import app
classes = []
for task_id in {ids}:
    try:
        app.AsyncResult(task_id).get(timeout=60)
    except Exception as error:
        classes.append(type(error))
from celery_workhorse import WorkhorseError
print(json.dumps([[cls.__name__, issubclass(cls, WorkhorseError)] for cls in classes]))
"""


@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_get_raises_the_packages_own_classes(any_release, database_url, tmp_path, serializer):
    with contextlib.closing(Releases(any_release, database_url, tmp_path)) as both:
        for side in (both.old, both.new):
            side.settings.update(result_serializer=serializer, result_accept_content=[serializer])
        worker = both.old.start_worker(pool="solo")
        calls = [["raise_error", [f"celery_workhorse.{module}", name], {}] for name, module in ERRORS.items()]
        ids = both.old.call(workload.send, *calls)
        both.old.call(workload.outcomes, ids)
        worker.kill()
        both.end_leases()

        raised = json.loads(both.new.python(MODULE, READ.format(ids=ids)).stdout)
        assert raised == [[name, True] for name in ERRORS]
