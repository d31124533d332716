"""The app and the database that a command works on, as given by ``celery -A app`` or ``celery -b URL``."""

from typing import Any

import click

from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.db.url import SCHEME, is_workhorse_url
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.operator import Operator, Supervise, supervised


def app_of(ctx: click.Context) -> Any:
    return ctx.obj.app


def database_of(ctx: click.Context) -> Database:
    """The broker's database, or the result backend's if only the backend is a ``workhorse://`` URL."""
    app = app_of(ctx)
    if is_workhorse_url(app.conf.broker_write_url):
        database: Database = app.connection_for_write().transport.database
    elif is_workhorse_url(app.conf.result_backend):
        database = app.backend.database
    else:
        raise ConfigurationError(
            f"Neither the broker nor the result backend is a {SCHEME} URL. "
            "Put `-A APP` or `-b URL` before the word `workhorse`."
        )
    return database


def admin_of(ctx: click.Context) -> Admin:
    return Admin.of(app_of(ctx))


def operator_of(ctx: click.Context, supervise: Supervise) -> Operator:
    return supervised(admin_of(ctx), supervise)


def use_schema(ctx: click.Context, schema: str) -> None:
    app = app_of(ctx)
    for setting in ("broker_transport_options", "result_backend_transport_options"):
        # In a namespace, such as Django's CELERY, the prefixed name wins.
        key = f"{app.namespace}_{setting}".upper() if app.namespace else setting
        app.conf[key] = {**(app.conf[setting] or {}), "schema": schema}
