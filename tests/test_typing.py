"""A user's code under mypy and pyright, with and without the celery-types stubs for Celery itself."""

import json
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.site import ROOT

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


TASKS = """\
from typing import Any

from celery import Celery

from celery_workhorse import Contract, ContractTask, Version, aio, contract_task

app = Celery("shop")

class Mail(ContractTask):
    max_retries = 5

@contract_task(app, name="send", base=Mail, contract=Contract(Version(1)))
def send(to: str, copies: int = 1) -> int:
    return copies

@contract_task(app, bind=True)
def export(self: ContractTask, tenant: int, after: str) -> str:
    if self.stopping == "shutdown":
        self.checkpoint(after=after, task=1)
    self.checkpoint(after)  # wrong
    stopping: bool = self.stopping  # wrong
    return after

@contract_task(acks_late=True)
def shared(cents: int) -> None: ...

@contract_task
def bare(cents: int) -> None: ...

@contract_task(app)
def alert(request: Any, error: Exception, traceback: str, team: str) -> None: ...

@contract_task(app)
async def fetch(url: str) -> bytes:
    return url.encode()

@contract_task(app, bind=True)
async def crawl(self: ContractTask, site: str, page: int = 0) -> int:
    await aio.checkpoint(self, page=page + 1)
    size: int = await aio.finish_on(None, len(await fetch(site)))
    word: str = await aio.finish_on(None, size)  # wrong
    unawaited: bytes = fetch(site)  # wrong
    return size

@contract_task
async def ping() -> bool:
    return True

body: bytes = fetch.delay("a").get() + fetch.apply_async(["a"]).get()
pages: int = crawl.delay("a", page=1).get()
answered: bool = ping.delay().get()
crawling = crawl.si("a") | fetch.s()
fetch.delay(1)  # wrong
crawl.s("a", page="1")  # wrong
length: int = fetch.delay("a").get()  # wrong

copies: int = send.delay("ann", copies=2).get(timeout=1) + send("ann")
repeated: bool = send.delay("ann").duplicate or send.apply_async(["ann"], countdown=1).duplicate
text: str = export.delay(1, after="a").get()
steps = send.s("ann") | export.s("a") | export.s(after="a") | shared.si(1) | bare.s()
send.s("ann").on_error(alert.s("billing"))
shared.delay(1), bare.delay(cents=1), send.name, send.delay("ann").id

send.delay(1)  # wrong
send.delay()  # wrong
send.delay("ann", copy=2)  # wrong
send.s(1.5)  # wrong
send.s("ann", copy=2)  # wrong
send.si()  # wrong
send(1)  # wrong
export.delay("a", "a")  # wrong
export.delay(export, 1, "a")  # wrong
export.s(1, 2)  # wrong
export.s(after=1)  # wrong
alert.s(7)  # wrong
shared.delay("1")  # wrong
bare.delay("1")  # wrong
number: int = export.delay(1, "a").get()  # wrong
word: str = send.delay("ann").duplicate  # wrong
"""


def environment(folder, *, stubs):
    """The tests' packages, with or without the stubs, and this one as if it were installed."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.suffix != ".pth" and (stubs or not entry.name.endswith("-stubs")):
            (packages / entry.name).symlink_to(entry)
    (packages / "celery_workhorse").symlink_to(ROOT / "celery_workhorse")
    assert (packages / "celery-stubs").exists() == stubs
    return folder / "bin" / "python"


def run(folder, module, *arguments):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env={}, capture_output=True, text=True).stdout


def mypy(folder, python, files):
    options = ["--strict", "--config-file=", "--ignore-missing-imports", f"--python-executable={python}"]
    report = run(folder, "mypy", *options, *files)
    found = re.findall(r"^(\S+):(\d+): error", report, re.MULTILINE)
    return {(name, int(line)) for name, line in found}, report


def pyright(folder, python, files):
    (folder / "pyrightconfig.json").write_text(json.dumps({"typeCheckingMode": "standard"}))
    report = run(folder, "basedpyright", "--pythonpath", python, *files)
    found = re.findall(r"(\w+\.py):(\d+):\d+ - error", report)
    return {(name, int(line)) for name, line in found}, report


@pytest.mark.parametrize("stubs", [True, False], ids=["with stubs", "without stubs"])
@pytest.mark.parametrize("checker", [mypy, pyright])
def test_sound_code_passes_and_each_mistake_is_caught(tmp_path, checker, stubs):
    # Without the stubs, Celery's own decorator has no types.
    files = {"tasks.py": TASKS, "mistaken.py": MISTAKEN, **({"sound.py": SOUND} if stubs else {})}
    for name, source in files.items():
        (tmp_path / name).write_text(source)
    found, report = checker(tmp_path, environment(tmp_path / "environment", stubs=stubs), files)
    wrong = {("tasks.py", n) for n, line in enumerate(TASKS.splitlines(), 1) if line.endswith("# wrong")}
    assert found == wrong | {("mistaken.py", line) for line in range(2, 8)}, report
