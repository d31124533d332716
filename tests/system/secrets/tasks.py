"""Tasks without a contract, as an app has them on the day that it changes its broker URL."""

import json
import os
import time
import zlib

from celery.exceptions import Ignore, Reject
from celery_batches import Batches
from kombu import serialization

from celery_workhorse import Contract, ContractTask, Version
from tests.system.contracts.journal import note

MODULE = __name__

# Each secret has the first word in it, and each value that must be found the second.
CANARY, HARMLESS = "c4n4ry", "h4rml3ss"

SEALED = "application/x-sealed"


def seal(value):
    return zlib.compress(json.dumps(value).encode())[::-1]


def register(app):
    serialization.register(
        "sealed", seal, lambda data: json.loads(zlib.decompress(data[::-1])), SEALED, "binary"
    )

    def end(task, how, secret, user):
        note(app, "got", (how, secret))
        text = f"{user} gave {secret}"
        if how == "fails" or (how == "retries" and not task.request.retries):
            raise (ValueError if how == "fails" else ConnectionError)(text)
        if how == "is expected":
            raise KeyError(text)
        if how == "exhausts":
            task.retry(countdown=0, max_retries=1)
        if how == "rejects":
            raise Reject(text, requeue=False)
        if how == "ignores":
            raise Ignore(text)
        if how == "dies":
            os._exit(1)
        if how == "reports":
            task.update_state(state="PROGRESS", meta={"text": text})
            raise Ignore
        if how == "calls":
            (audit.si(user, text) | audit.si(user, note=text)).delay()
        if how == "replaces":
            return task.replace(audit.si(user, text))
        while how == "holds" and not os.path.exists(f"{app.conf.test_folder}/release"):
            time.sleep(0.02)
        return {"user": user, "text": text, "access_token": f"new-{CANARY}"} if how == "returns" else user

    options = {
        "bind": True,
        "autoretry_for": (ConnectionError,),
        "default_retry_delay": 0,
        "throws": (KeyError,),
    }

    @app.task(name="login", **options)
    def login(self, user, password, how="succeeds"):
        return end(self, how, password, user)

    @app.task(name="reset", **options)
    def reset(self, payload, config, how="succeeds"):
        assert payload["reset_url"].endswith(payload["token"])
        return end(self, how, config["servers"][0].pop("smtpPassword"), payload["user"])

    @app.task(name="audit")
    def audit(user, note):
        return user

    @app.task(name="step")
    def step(given, user, api_key):
        note(app, "got", ("step", api_key))
        return user

    @app.task(name="errback")
    def errback(request, error, traceback):
        note(app, "errors", (type(error).__name__, str(error)))
        raise RuntimeError("The errback has failed too.")

    @app.task(name="open", **options)
    def open_account(self, user, number, how="succeeds"):
        return end(self, how, number, user)

    marks = Version(1, sensitive_payload_keys=["iban"], sensitive_result_keys=["iban", "pin"])

    @app.task(name="look_up", base=ContractTask, contract=Contract(marks))
    def look_up(user, iban):
        return {"user": user, "iban": iban, "pin": 7391}

    @app.task(name="heir")
    def heir(account, how):
        note(app, "got", (f"heir {how}", account["iban"]))
        if how == "raises":
            raise ValueError(f"{account['user']} has {account['iban']}")
        if how == "calls":
            audit.delay(account["user"], account)
            audit.delay(account["user"], f"of {account['iban']}")
        return {"copy": account["iban"], **account}

    @app.task(name="batch", base=Batches, flush_every=2, flush_interval=1)
    def batch(requests):
        for request in requests:
            note(app, "batched", [request.args, request.kwargs])
