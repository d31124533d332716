import datetime
import decimal
import enum
import sys
import uuid
from typing import Literal, NewType

import pytest
from pydantic import BaseModel, SecretStr

from celery_workhorse import ContractTask, ContractValidationError
from celery_workhorse.contracts.scaffold import scaffold
from tests.support.site import ROOT

MODULE = __name__

UserId = NewType("UserId", int)


class Urgency(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Folder(BaseModel):
    key: SecretStr
    folders: list["Folder"] = []


def send(
    self,
    to: "list[str]",
    api_token: str,
    copies: int | None = 1,
    *,
    reply_to: str = None,  # noqa: RUF013
    note="",
) -> dict[str, int]:
    return {"sent": len(to)}


def register(app):
    app.task(name="mail.send", bind=True, autoretry_for=(OSError,))(send)


def contract_in(source):
    namespace = {}
    exec(source, namespace)
    return namespace["CONTRACT"]


def test_the_printed_contract_fits_the_task_and_once_enforced_refuses_a_wrong_call(site):
    done = site.celery(MODULE, "workhorse", "contracts", "scaffold", "mail.send")
    assert done.returncode == 0, done.stderr
    assert "# api_token sounds secret." in done.stdout
    assert "# Anything passes as note: it has no type hint." in done.stdout
    (version,) = contract_in(done.stdout).versions
    assert version.parameters == ("to", "api_token", "copies")
    assert version.result.document == {"type": "object", "additionalProperties": {"type": "integer"}}

    def task(name, source):
        return site.app().task(name=name, bind=True, base=ContractTask, contract=contract_in(source))(send)

    task("lenient", done.stdout).delay("not a list", "t")
    strict = task("strict", done.stdout.replace("enforce=False,", ""))
    strict.delay(["a"], "t", None, reply_to=None, note={})
    for args, kwargs in [(("not a list", "t"), {}), ((["a"],), {}), ((["a"], "t"), {"replyto": "b"})]:
        with pytest.raises(ContractValidationError):
            strict.delay(*args, **kwargs)
    assert site.count("message") == 2


def test_the_manual_shows_what_is_printed():
    def send_email(to: str, api_token: str, copies: int = 1) -> None: ...

    assert scaffold("mail.send", send_email) in (ROOT / "docs" / "adopting.md").read_text("utf-8")


def test_an_unknown_task_gets_a_suggestion(site):
    done = site.celery(MODULE, "workhorse", "contracts", "scaffold", "send")
    assert done.returncode == 4
    assert "no task send. Did you mean mail.send?" in done.stderr


@pytest.mark.parametrize(
    ("hint", "schema"),
    [
        (UserId, {"type": "integer"}),
        (decimal.Decimal | None, {"type": ["string", "number", "null"]}),
        (uuid.UUID | None, {"anyOf": [{"type": "string", "format": "uuid"}, {"type": "null"}]}),
        (datetime.date, {"type": "string", "format": "date"}),
        (Literal["a", True], {"enum": ["a", True]}),
        (Urgency, {"enum": [1, 2]}),
        (list, {"type": "array"}),
        (tuple[float, ...], {"type": "array", "items": {"type": "number"}}),
        (tuple[bool], {"type": "array", "prefixItems": [{"type": "boolean"}], "minItems": 1, "maxItems": 1}),
        ("OnlyForTypeChecking", {}),
        (Folder, {}),
    ],
)
def test_usual_hints_need_no_pydantic_and_others_are_left_open_with_a_note(hint, schema, monkeypatch):
    def function(value: hint, count: int) -> None: ...

    monkeypatch.setitem(sys.modules, "pydantic", None)
    source = scaffold("task", function)
    properties = contract_in(source).versions[0].payload.document["properties"]
    assert properties == {"value": schema, "count": {"type": "integer"}}
    assert ("# Anything passes as value" in source) == (not schema)


def test_models_and_their_secrets_are_written_out():
    def function(folder: Folder, pin: SecretStr, *more: Folder, **tags: str) -> list[Folder]: ...

    (version,) = contract_in(scaffold("task", function)).versions
    assert version.parameters == ("folder", "pin", "*more")
    assert {"pin", "/folder/key", "/more/*/key"} <= version.sensitive_payload_keys
    assert "/*/key" in version.sensitive_result_keys
    good = {"folder": {"key": "k", "folders": [{"key": "k"}]}, "pin": "1", "colour": "red"}
    assert version.payload.violation(good) is None
    assert version.payload.violation({**good, "more": [{"key": "k", "folders": [{}]}]})
    assert version.payload.violation({**good, "colour": 1})
