"""Tasks with secrets that a key cannot be cut out of, and one whose hooks ask for the original error."""

import json
from pathlib import Path

from pydantic import BaseModel, Json, SecretStr, create_model

from celery_workhorse import Contract, ContractTask, Version

MODULE = __name__


class Login(BaseModel):
    user: str
    password: SecretStr


class Envelope(BaseModel):
    login: Json[Login]


def register(app):
    def task(name, version, base=ContractTask, **options):
        return app.task(name=name, base=base, contract=Contract(version), **options)

    def length(login, note):
        return len(login)

    keys = {"sensitive_payload_keys": ["/login/password"]}
    task("json argument", Version(1, payload=create_model("P", login=(Json[Login], ...), note=(str, ...))))(
        length
    )
    task("string", Version(1, payload={"properties": {"login": {"type": "string"}}}, **keys))(length)
    task("no schema", Version(1, **keys))(length)

    @task("json field", Version(1, payload=create_model("P", login=(Envelope, ...))), pydantic=True)
    def json_field(login: Envelope, note):
        return len(login.login.password.get_secret_value())

    class Hooked(ContractTask):
        def _note(self, hook, error):
            with Path(app.conf.test_folder, "originals").open("a") as file:
                print(json.dumps([hook, type(error).__name__, repr(error.original())]), file=file)

        def on_retry(self, exc, *_):
            self._note("on_retry", exc)

        def on_failure(self, exc, *_):
            self._note("on_failure", exc)
            raise exc.original()

    retrying = {"autoretry_for": (KeyError,), "max_retries": 1, "default_retry_delay": 0}

    @task("failing", Version(1, sensitive_payload_keys=["token"]), Hooked, **retrying)
    def failing(token):
        raise KeyError(token)
