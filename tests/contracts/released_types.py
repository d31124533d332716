"""Contracts over many types. released_types.lock.json is their lock file, as release 0.1.0 wrote it.

Never write that file again with later code: users' lock files and stored versions are like it.
"""

import datetime
import decimal
import ipaddress
import pathlib
from collections.abc import Sequence
from typing import Annotated, Generic, Literal, NamedTuple, TypeVar

from celery import Celery
from pydantic import (
    AliasChoices,
    AnyUrl,
    Base64Bytes,
    BaseModel,
    Field,
    Json,
    SecretBytes,
    SecretStr,
    create_model,
)

from celery_workhorse import Contract, ContractTask, Version
from tests.contracts.generated_models import Generator

T = TypeVar("T")


class Page(BaseModel, Generic[T]):
    items: Sequence[T]


class Point(NamedTuple):
    x: int
    y: float


class Login(BaseModel):
    user: str
    password: SecretStr = Field(validation_alias=AliasChoices("pw", "pass"))


class Folder(BaseModel):
    key: SecretBytes | None = None
    folders: list["Folder"] = []


class Assorted(BaseModel):
    page: Page[Login]
    in_text: Json[Login]
    folder: Folder
    point: Point
    url: AnyUrl
    address: ipaddress.IPv4Address
    path: pathlib.Path
    data: Base64Bytes
    at: datetime.time
    price: Annotated[decimal.Decimal, Field(gt=0, max_digits=6)]
    mode: Literal["a", 1, None]
    text: str


def build(seeds=range(12)):
    app = Celery("released", broker="memory://", set_as_current=False)
    models = {f"generated {seed}": Generator(seed, lossy=seed % 2).model()[0] for seed in seeds}
    for name, model in {**models, "assorted": Assorted}.items():
        listed = ["/item/text/password"] if model is Assorted else []
        payload = create_model("Payload", item=(model, ...))
        contract = Contract(Version(1, payload=payload, result=model, sensitive_payload_keys=listed))

        @app.task(name=name, base=ContractTask, contract=contract, shared=False, pydantic=True)
        def job(item: model): ...

    def greet(session, greeting, *names): ...

    contract = Contract(Version(1, parameters=["greeting", "*names"]))
    app.task(name="decorated", base=ContractTask, contract=contract, shared=False, typing=False)(greet)
    return app
