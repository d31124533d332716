"""Builds the Flask application."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import flask
from jinja2 import StrictUndefined
from werkzeug.exceptions import HTTPException

from celery_workhorse.contracts.errors import WorkhorseError
from celery_workhorse.dashboard import (  # noqa: F401 (the routes register themselves)
    blueprints,
    contract_routes,
    dead_letter_routes,
    erase_routes,
    formatting,
    forms,
    health_routes,
    holding_routes,
    list_filters,
    notices,
    overview_routes,
    queue_counts,
    schedule_routes,
    search_routes,
    stats_routes,
    task_routes,
)
from celery_workhorse.dashboard.access_control import AccessControl
from celery_workhorse.db.errors import ConnectionLost, SchemaError, StatementError
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.errors import BadRequest, NotFound, code_of, explained, next_steps_of
from celery_workhorse.operations.stats import stats

_STATUS = {BadRequest: 400, NotFound: 404, StatementError: 500, ConnectionLost: 503, SchemaError: 503}

# What may pass by itself, so that the page waits for it.
_TROUBLES = {
    ConnectionLost: "The database is down",
    SchemaError: "The database is not set up",
    StatementError: "The database refused a statement",
}


def create_app(
    source: Any, *, password: str | None, read_only: bool = False, allowed_hosts: Iterable[str] = ()
) -> flask.Flask:
    """``source`` is a Celery app or a ``workhorse://`` URL.

    ``password`` has no default. Pass None only if nobody else can reach the dashboard, or if a proxy signs
    users in. ``allowed_hosts`` are the host names that browsers use for it, besides the loopback names.
    """
    admin = functools.cache(lambda: Admin.at(source) if isinstance(source, str) else Admin.of(source))
    # A wrong setting is refused now. If it takes a database that is down to tell, each request tries again.
    with contextlib.suppress(ConnectionLost):
        admin()
    application = flask.Flask(__package__)
    # The largest form holds a token and the ids of one page of a list.
    application.config["MAX_CONTENT_LENGTH"] = 64 * 1024
    application.config["READ_ONLY"] = read_only
    application.jinja_options = {
        "finalize": formatting.finalize,
        "undefined": StrictUndefined,
        "trim_blocks": True,
        "lstrip_blocks": True,
    }
    application.jinja_env.filters.update(
        formatting.FILTERS, rate=stats.rate_in_words, seconds=stats.seconds_in_words
    )
    application.jinja_env.globals.update(
        read_only=read_only,
        task_url=formatting.task_url,
        place=forms.place,
        tags_of=list_filters.tags_of,
        with_tags=list_filters.with_tags,
    )
    access_control = AccessControl(password, allowed_hosts, read_only=read_only)

    @application.get("/livez")
    def livez() -> flask.Response:
        return flask.Response(mimetype="text/plain")

    @application.before_request
    def authorize() -> None:
        # An orchestrator has no password, and asks by address. The answer tells nothing.
        if flask.request.endpoint == "livez":
            return
        actor = access_control.authorize()
        if flask.request.endpoint != "static":
            flask.g.admin = admin().acting_as(actor)

    @application.after_request
    def count_again_after_an_action(response: flask.Response) -> flask.Response:
        if flask.request.method == "POST" and response.status_code < 400:
            queue_counts.shared().forget()
        return response

    application.after_request(access_control.add_security_headers)
    application.after_request(notices.expire)
    application.context_processor(lambda: {"notice": notices.current()})
    application.register_blueprint(blueprints.pages)
    application.register_blueprint(blueprints.actions)
    application.register_error_handler(WorkhorseError, _error_page)
    application.register_error_handler(404, _not_found_page)
    return application


def _error_page(error: WorkhorseError) -> tuple[str, int]:
    error = explained(error)
    status = code_of(error, _STATUS, 409)
    # libpq indents its later lines with a tab, which the page would show as an escape.
    message = str(error).replace("\n\t", "\n")
    trouble = next((words for kind, words in _TROUBLES.items() if isinstance(error, kind)), None)
    shown = {"message": message, "steps": next_steps_of(error), "trouble": trouble}
    return flask.render_template("error.html", status=status, **shown), status


def _not_found_page(_: HTTPException) -> tuple[str, int]:
    return flask.render_template(
        "error.html", status=404, message="There is no such page.", steps=(), trouble=None
    ), 404
