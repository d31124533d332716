"""The routes that run ``doctor`` and list the encryption keys. Each is slow, and waits to be asked."""

from flask import current_app, g, render_template, request
from werkzeug import Response

from celery_workhorse.dashboard import long_operations
from celery_workhorse.dashboard.blueprints import pages
from celery_workhorse.operations.doctor import doctor as checks
from celery_workhorse.operations.keys import keys as stored_keys


@pages.get("/doctor")
def doctor() -> str | Response:
    if "run" not in request.args:
        return render_template("doctor.html", operation=None)
    admin, try_writes = g.admin, not current_app.config["READ_ONLY"]
    return long_operations.page("doctor.html", lambda _: checks.examine(admin, try_writes=try_writes))


@pages.get("/keys")
def keys() -> str | Response:
    if "run" not in request.args:
        return render_template("keys.html", operation=None)
    admin = g.admin
    return long_operations.page("keys.html", lambda meter: stored_keys.listing(admin, meter))
