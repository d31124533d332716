"""The routes that show contracts and pin their versions."""

from flask import g, render_template, request, url_for
from werkzeug import Response

from celery_workhorse.admin import contracts as contract_api
from celery_workhorse.admin import version_usage
from celery_workhorse.dashboard import notices
from celery_workhorse.dashboard.blueprints import actions, pages


@pages.get("/contracts")
def contracts() -> str:
    name = request.args.get("task")
    if not name:
        return render_template("contracts.html", contracts=version_usage.listing(g.admin))
    (contract,) = version_usage.listing(g.admin, name)
    names = [str(use.version) for use in contract.versions]
    older, newer = request.args.get("from", names[-2:][0]), request.args.get("to", names[-1])
    lines = contract_api.diff(g.admin, name, older, newer)
    return render_template("contract.html", contract=contract, older=older, newer=newer, lines=lines)


@actions.post("/contracts/pin")
def pin() -> Response:
    task, version = request.args["task"], request.args["version"]
    contract_api.pin(g.admin, task, version)
    return notices.redirect(url_for("pages.contracts", task=task), f"Pinned version {version}.")


@actions.post("/contracts/unpin")
def unpin() -> Response:
    task = request.args["task"]
    contract_api.unpin(g.admin, task)
    return notices.redirect(url_for("pages.contracts", task=task), "Lifted the pin.")
