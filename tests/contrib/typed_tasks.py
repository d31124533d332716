"""Tasks whose contracts are types. Each answers with a digest, which proves that it got the real secret."""

import dataclasses
import hashlib

from pydantic import BaseModel, Field, SecretStr

from celery_workhorse import Contract, ContractTask, Version

MODULE = __name__


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


class Login(BaseModel):
    user: str
    password: SecretStr = Field(min_length=12)


class SignIn(BaseModel):
    login: Login


@dataclasses.dataclass
class Session:
    user: str
    cookie: SecretStr


@dataclasses.dataclass
class Visit:
    session: Session
    token: SecretStr


def register(app):
    def task(name, contract, **options):
        return app.task(name=name, base=ContractTask, contract=Contract(contract), **options)

    @task("check", Version(1, payload=SignIn, result=str), pydantic=True, pydantic_strict=False)
    def check(login: Login) -> str:
        return digest(login.password.get_secret_value())

    @task("renew", Version(1, payload=SignIn, result=Login), pydantic=True)
    def renew(login: Login) -> Login:
        return Login(user=login.user, password=login.password.get_secret_value() + "!")

    @task("open", Version(1, payload=Login, result=Session))
    def open_session(user, password):
        return Session(user, SecretStr(password + "?"))

    @task("visit", Version(1, payload=Visit))
    def visit(session, token):
        return digest(session["cookie"] + token)

    @task("pickled", Version(1, payload=Visit), serializer="pickle")
    def pickled(session, token):
        return digest(session.cookie.get_secret_value() + token.get_secret_value())
