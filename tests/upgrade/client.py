"""``python -m tests.upgrade.client FUNCTION ARGUMENTS`` runs one function of ``workload.py``."""

import json
import sys

from tests.support.app import app
from tests.upgrade import tasks, workload

value = getattr(workload, sys.argv[1])(app, *json.loads(sys.argv[2]))
print(json.dumps({"value": value, "code": tasks.code_folders()}))
