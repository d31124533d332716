"""One application, which runs on every release and on this code."""

import importlib
import json
import sys
from pathlib import Path

import psycopg
from pydantic import BaseModel, SecretStr

import celery_workhorse
from celery_workhorse import Contract, ContractTask, Version, unchanged
from tests.support import libpq_url, wait_until

MODULE = __name__

TOKEN = "upgrade-canary"

# Release 0.1 has no limits, unique keys, encryption, finish_on or scheduler.
IS_FIRST_RELEASE = not hasattr(celery_workhorse, "Concurrency")

_TEXT = {"type": "string"}
_SENT = {"type": "object", "properties": {"sent": _TEXT, "receipt": _TEXT}, "required": ["sent"]}


def _record(*names):
    return {"type": "object", "properties": dict.fromkeys(names, _TEXT), "required": list(names)}


def _mail_contract():
    return Contract(
        Version(
            1,
            payload=_record("key", "token"),
            result=_SENT,
            sensitive_payload_keys=["token"],
            sensitive_result_keys=["receipt"],
        ),
        Version(
            2,
            payload=_record("key", "language", "token"),
            result=_SENT,
            migrate=lambda payload: {**payload, "language": "en"},
            downgrade=lambda payload: {"key": payload["key"], "token": payload["token"]},
        ),
    )


class Login(BaseModel):
    key: str
    token: SecretStr
    tries: int = 1


def code_folders():
    """Where this process's ``celery_workhorse`` modules were loaded from."""
    return sorted(
        {
            module.__file__.rpartition("/celery_workhorse/")[0]
            for name, module in sys.modules.copy().items()
            if name.partition(".")[0] == celery_workhorse.__name__ and getattr(module, "__file__", None)
        }
    )


def register(app):
    folder = Path(app.conf.test_folder)

    def record(key):
        """Every run of every task has a key of its own, so that a lost or doubled one shows."""
        with (folder / "runs").open("ab", buffering=0) as runs:
            runs.write(json.dumps({"key": key, "code": code_folders()}).encode() + b"\n")

    def wait_for_gate(key):
        record(key)
        wait_until((folder / f"{key}.open").exists, 150)
        return key

    @app.task(name="early")
    def early(key):
        record(key)
        return key

    @app.task(name="late", acks_late=True)
    def late(key):
        record(key)
        return key

    app.task(name="gated_early")(wait_for_gate)
    app.task(name="gated_late", acks_late=True)(wait_for_gate)

    @app.task(name="follow")
    def follow(earlier, key):
        """A chain's step or a chord's body."""
        record(key)
        return [earlier, key]

    def retry_once(self, key, queue):
        record(f"{key}/{self.request.retries}")
        if not self.request.retries:
            raise self.retry(countdown=0.1, queue=queue)
        return key

    app.task(name="retry_early", bind=True)(retry_once)
    app.task(name="retry_late", bind=True, acks_late=True)(retry_once)

    @app.task(name="fragile")
    def fragile(key):
        record(key)
        if not (folder / "mended").exists():
            raise OSError("not mended yet")
        return key

    def mail(key, language, token):
        record(key)
        if key.endswith("fragile") and not (folder / "mended").exists():
            raise ValueError(token)
        return {"sent": f"{key} {language} {token == TOKEN}", "receipt": token}

    for name in ("mail", "pinned_mail"):
        app.task(name=name, base=ContractTask, contract=_mail_contract(), acks_late=name == "mail")(mail)

    @app.task(name="use_receipt")
    def use_receipt(result, key):
        """Gets the sensitive key that the stored result lacks."""
        record(key)
        return result["receipt"] == TOKEN

    @app.task(name="login", base=ContractTask, contract=Contract(Version(1, payload=Login)))
    def login(key, token, tries=1):
        record(key)
        return token == TOKEN

    @app.task(name="tick", bind=True)
    def tick(self, name):
        record(f"tick/{name}/{self.request.id}")

    @app.task(name="raise_error")
    def raise_error(module, name):
        raise getattr(importlib.import_module(module), name)("on purpose")

    # This would take anything, so only the worker can keep a placeholder from it.
    lax = Contract(
        Version(1, sensitive_payload_keys=["token"], sensitive_result_keys=["receipt"]), enforce=False
    )

    @app.task(name="lax_errback", base=ContractTask, contract=lax)
    def lax_errback(request, error, traceback, key, token):
        record(f"{key} {token == TOKEN}")

    @app.task(name="use_secrets", base=ContractTask, contract=lax)
    def use_secrets(results, key, token):
        record(key)
        return [results[0]["receipt"] == TOKEN, results[1], token == TOKEN]

    # What a worker without this setting lacks.
    versions = [Version(1, payload=_record("key"))]
    if app.conf.get("test_next_deploy"):
        app.task(name="added")(early.run)
        versions.append(Version(2, payload=_record("key"), migrate=unchanged))
    app.task(name="grown of late", base=ContractTask, contract=Contract(*versions))(early.run)

    if IS_FIRST_RELEASE:
        return
    from celery_workhorse import Concurrency, Debounce, Rate, Unique

    @app.task(name="finished", acks_late=True)
    def finished(key):
        with psycopg.connect(libpq_url(app.conf.broker_url)) as connection:
            celery_workhorse.finish_on(connection, key)
        wait_for_gate(key)

    def keyed(key, note=None):
        record(key)
        return [key, note]

    for name, options in {
        "limited": {"limits": [Concurrency(1), Rate(1000, by=["key"])]},
        "unique": {"unique": Unique(by=["key"], seconds=3600)},
        "debounced": {"unique": Debounce(0.2, by=["key"])},
        "hourly": {"limits": [Rate(1, per=3600)]},
    }.items():
        app.task(name=name, base=ContractTask, **options)(keyed)
    app.task(name="gated_limited", base=ContractTask, limits=[Concurrency(1)], acks_late=True)(wait_for_gate)
