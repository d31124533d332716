"""An app that handles one secret in every way. ``test_marked`` says whether its keys are marked sensitive."""

import asyncio
import json
import logging
import os
from pathlib import Path

from celery import Task, group, signals
from celery.exceptions import Ignore, Reject

from celery_workhorse import Contract, ContractTask, Version
from tests.support import wait_until
from tests.system.contracts.journal import note

MODULE = __name__

# Put together, so that a traceback's line of source cannot hold it.
CANARY = "-".join(["canary", "7f3a9c"])


class EverythingFormatter(logging.Formatter):
    """As a JSON formatter that prints extras."""

    def format(self, record):
        return json.dumps({**vars(record), "text": super().format(record)}, default=repr)


def log_everything(logger, **_):
    for handler in logger.handlers:
        handler.setFormatter(EverythingFormatter())


def register(app):
    marked = app.conf.get("test_marked", True)
    signals.after_setup_logger.connect(log_everything)
    signals.after_setup_task_logger.connect(log_everything)

    def task(name, *versions, payload=("token", "/nested/*/token"), result=("token",), **options):
        keys = {"sensitive_payload_keys": payload, "sensitive_result_keys": result} if marked else {}
        # Only the last version marks anything, and that must cover the earlier ones.
        migrate = {"migrate": options.pop("migrate")} if versions else {}
        contract = Contract(*versions, Version(len(versions) + 1, **keys, **migrate))
        options = {"bind": True, "shared": False, "default_retry_delay": 0, "max_retries": 1, **options}
        return app.task(name=name, base=ContractTask, contract=contract, **options)

    @task("login", track_started=True)
    def login(self, user, token, nested=()):
        note(app, "got", (user, nested[0]["token"] if nested else token))
        self.update_state(state="PROGRESS", meta={"token": token, "step": 1})
        self.send_event("task-progress", token=token, step=1)
        return {"user": user, "token": token}

    @task("hold")
    def hold(self, token):
        note(app, "got", ("hold", token))
        wait_until((Path(app.conf.test_folder) / "release").exists, 120)

    @task("raises", autoretry_for=(KeyError,), throws=(ValueError,))
    def raises(self, how, token):
        note(app, "got", (how, token))
        if how == "autoretry":
            raise KeyError(token)
        if how == "exhausts":
            self.retry()
        if how == "rejects":
            raise Reject(token)
        if how == "expected":
            raise ValueError(token)
        if how == "dies":
            os._exit(1)
        if how == "is cancelled":
            raise asyncio.CancelledError(token)
        if how == "stores its error":
            self.update_state(state="FAILURE", meta=ValueError(token))
            raise Ignore
        if how == "bad result":
            return {"token": token, "ratio": float("nan")}
        try:
            raise OSError(token)
        except OSError as error:
            if how == "retry with cause":
                self.retry(exc=error)
            raise RuntimeError("with a cause") from error

    def crash(payload):
        note(app, "got", ("migration", payload["token"]))
        raise LookupError(payload["token"])

    @task("migrates", Version(1, parameters=["token"]), migrate=crash)
    def migrates(self, token):
        raise AssertionError("Its migration fails.")

    @task("child", payload=["own_token"], result=())
    def child(self, parent, own_token):
        note(app, "got", ("child", parent["token"]))
        note(app, "got", ("child's own", own_token))

    @task("replaced")
    def replaced(self, token, many):
        issue = app.tasks["issue"]
        return self.replace(group(issue.s(), issue.s()) if many else issue.s())

    class Hooked(ContractTask):
        def on_failure(self, exc, task_id, args, kwargs, einfo):
            note(app, "got", ("hook", args[0]))
            raise RuntimeError(args[0])

    keys = ["token"] if marked else []

    @app.task(
        name="hooked", base=Hooked, shared=False, contract=Contract(Version(1, sensitive_payload_keys=keys))
    )
    def hooked(token):
        raise ValueError

    @app.task(name="issue", base=Task, shared=False)
    def issue():
        return {"user": "issued", "token": CANARY}

    @app.task(name="plain", bind=True, shared=False)
    def plain(self, value, why):
        if not self.request.retries:
            self.retry(countdown=0, headers={"replaced": True})
        note(app, "got", (why, (value[0] if isinstance(value, list) else value)["token"]))
