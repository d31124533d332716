"""A user's code under strict mypy, with the celery-types stubs for Celery itself."""

import re
import subprocess
import sys

SOUND = """
import dataclasses
from pathlib import Path
from typing import Annotated, Any, Literal

import psycopg
from celery import Celery
from pydantic import BaseModel, Field

from celery_workhorse import (
    Contract, ContractTask, ContractValidationError, SizeLimitError, Version,
    publish_on, sync_contracts, unchanged,
)
from celery_workhorse.contrib.django import database_url
from celery_workhorse.testing import Broker

class Card(BaseModel):
    kind: Literal["card"]

class Invoice(BaseModel):
    kind: Literal["invoice"]

@dataclasses.dataclass
class Receipt:
    number: int

def add_reply_to(payload: dict[str, Any]) -> dict[str, Any]:
    return {**payload, "reply_to": "nobody"}

MAIL = {"type": "object", "required": ["to"]}
CONTRACT = Contract(
    Version(1, payload=MAIL, parameters=["to"], sensitive_payload_keys=["token"]),
    Version(2, payload=Path("mail.json"), result=Receipt, migrate=add_reply_to, downgrade=unchanged),
    Version("next", payload=Annotated[Card | Invoice, Field(discriminator="kind")], migrate=unchanged),
    Version("last", result=list[Receipt] | None, migrate=lambda payload: payload, downgrade_result=unchanged),
    current=2,
    on_newer="run",
)

app = Celery("shop", broker=database_url({"ENGINE": "postgresql", "NAME": "shop"}))

@app.task(name="send", base=ContractTask, contract=CONTRACT)
def send(to: str, reply_to: str) -> Receipt:
    return Receipt(1)

class Mail(ContractTask):
    contract = CONTRACT

@app.task(name="resend", base=Mail, bind=True)
def resend(self: Mail, to: str) -> None:
    raise self.retry(countdown=1)

def order(connection: psycopg.Connection[Any]) -> str | int:
    sync_contracts(app)
    try:
        with publish_on(connection):
            return send.delay("ada", "bob").id
    except ContractValidationError as error:
        return error.schema_path
    except SizeLimitError as error:
        return error.max_bytes

def test_order(workhorse: Broker) -> str:
    return workhorse.assert_enqueued(send, to="ada").queue
"""

MISTAKEN = """\
from celery_workhorse import Contract, SizeLimitError, Version
from celery_workhorse import Contracts
Contract(Version(1), on_newer="wait")
Contract([Version(1)])
Version(2, migrate=len)
Version(1, sensitive_keys=["token"])
def size(error: SizeLimitError) -> str: return error.max_bytes
"""


def test_sound_code_passes_and_each_mistake_is_caught(tmp_path):
    (tmp_path / "sound.py").write_text(SOUND)
    (tmp_path / "mistaken.py").write_text(MISTAKEN)
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", "sound.py", "mistaken.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = set(re.findall(r"^(\S+):(\d+): error", report, re.MULTILINE))
    assert found == {("mistaken.py", str(line)) for line in range(2, 8)}, report
