"""A task whose token is marked sensitive if the setting ``test_marked`` says so."""

from celery_workhorse import Contract, ContractTask, Version
from tests.system.endings import tasks

MODULE = __name__


def register(app):
    tasks.register(app)
    keys = ["token"] if app.conf.get("test_marked") else []

    @app.task(name="log_in", base=ContractTask, contract=Contract(Version(1, sensitive_payload_keys=keys)))
    def log_in(user, token):
        if user == "nobody":
            raise KeyError(token)
