import datetime
import decimal
import enum
import importlib
import json
import sys
import uuid
from typing import Literal, NewType

import pytest
from celery import Task
from pydantic import BaseModel, SecretStr

from celery_workhorse import ContractTask, ContractValidationError
from celery_workhorse.contracts.scaffold import first_contract
from tests.support.operating import Console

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


class Double(Task):
    name = '2 "odd"\nname'

    def run(self, number: int):
        return 2 * number


def register(app):
    app.task(name="mail.send", bind=True, autoretry_for=(OSError,))(send)
    app.task(name="other.send", bind=True, base=type("Own", (Task,), {}))(send)
    app.task(name="loads")(json.loads)
    # A class of its own for each app, since a class is bound to one.
    app.register_task(type("Double", (Double,), {"__module__": MODULE}))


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


def test_what_is_written_for_all_tasks_imports_and_runs_their_calls_unenforced(site, monkeypatch):
    console, folder = Console(site.app(MODULE)), site.folder / "written"
    said = console("contracts", "scaffold", "--all", "--out", folder)
    assert f"{folder}/tests_cli_test_scaffold.py: 3 tasks" in said
    assert f"{folder}/json.py: 1 task" in said
    assert "exists" in console("contracts", "scaffold", "--all", "--out", folder, code=2)
    assert "either" in console("contracts", "scaffold", "--all", code=2)

    monkeypatch.syspath_prepend(site.folder)
    annotations = importlib.import_module("written").TASK_ANNOTATIONS
    site.worker(MODULE, "--pool=solo", task_annotations=annotations)
    tasks = site.app(MODULE, task_annotations=annotations).tasks
    assert tasks["mail.send"].delay("not a list", "t").get(timeout=30) == {"sent": 10}
    assert tasks["other.send"].delay(["a"], api_token="t").get(timeout=30) == {"sent": 1}
    assert tasks['2 "odd"\nname'].delay(2).get(timeout=30) == 4
    assert tasks["loads"].delay("[1]").get(timeout=30) == [1]
    assert site.count("contract_version") == 4


def test_a_class_is_told_to_keep_its_bases(site):
    said = Console(site.app(MODULE))("contracts", "scaffold", Double.name)
    assert "Add ContractTask to the bases of Double" in said
    assert contract_in(said).versions[0].parameters == ("number",)


def test_an_unknown_task_gets_a_suggestion(site):
    done = site.celery(MODULE, "workhorse", "contracts", "scaffold", "mail.sent")
    assert done.returncode == 4
    assert "no task mail.sent. Did you mean mail.send?" in done.stderr


@pytest.mark.parametrize(
    ("hint", "schema"),
    [
        (UserId, {"type": "integer"}),
        (
            decimal.Decimal | None,
            {"anyOf": [{"type": ["string", "number"], "format": "decimal"}, {"type": "null"}]},
        ),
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
    source = first_contract(function, [])
    properties = contract_in(source).versions[0].payload.document["properties"]
    assert properties == {"value": schema, "count": {"type": "integer"}}
    assert ("# Anything passes as value" in source) == (not schema)


def test_models_and_their_secrets_are_written_out():
    def function(folder: Folder, pin: SecretStr, *more: Folder, **tags: str) -> list[Folder]: ...

    (version,) = contract_in(first_contract(function, [])).versions
    assert version.parameters == ("folder", "pin", "*more")
    assert {"pin", "/folder/key", "/more/*/key"} <= version.sensitive_payload_keys
    assert "/*/key" in version.sensitive_result_keys
    good = {"folder": {"key": "k", "folders": [{"key": "k"}]}, "pin": "1", "colour": "red"}
    assert version.payload.violation(good) is None
    assert version.payload.violation({**good, "more": [{"key": "k", "folders": [{}]}]})
    assert version.payload.violation({**good, "colour": 1})
