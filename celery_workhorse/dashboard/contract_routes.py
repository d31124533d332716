"""The routes that show contracts and their versions, and that change them."""

from flask import g, render_template, request, url_for
from werkzeug import Response

from celery_workhorse.dashboard import forms, long_operations, notices
from celery_workhorse.dashboard.blueprints import actions, pages
from celery_workhorse.operations.gate import gate
from celery_workhorse.operations.text import counted
from celery_workhorse.operations.versions import contracts as contract_api
from celery_workhorse.operations.versions import downgrade, pin_warnings, version_detail, version_usage


@pages.get("/contracts")
def contracts() -> str:
    name, exact = request.args.get("task"), "exact" in request.args
    if not name:
        found = version_usage.listing(g.admin, exact=exact)
        return render_template(
            "contracts.html", contracts=found, has_tasks=contract_api.has_tasks(g.admin.app)
        )
    # Read first, so that a change while the page is made counts as a later one.
    revision = version_usage.policy_of(g.admin, name).revision
    (contract,) = version_usage.listing(g.admin, name, exact=exact)
    names = [str(use.version) for use in contract.versions]
    older, newer = request.args.get("from", names[-2:][0]), request.args.get("to", names[-1])
    lines = contract_api.diff(g.admin, name, older, newer)
    return render_template(
        "contract.html", contract=contract, revision=revision, older=older, newer=newer, lines=lines
    )


@pages.get("/contracts/version")
def version() -> str:
    task, name = request.args.get("task", ""), request.args.get("version", "")
    policy = version_usage.policy_of(g.admin, task)
    detail = version_detail.show(g.admin, task, name, exact="exact" in request.args)
    return render_template(
        "version.html",
        detail=detail,
        revision=policy.revision,
        is_last=detail.version == list(policy.documents)[-1],
        has_code=contract_api.declared_under(g.admin, policy) is not None,
        lines=contract_api.diff(
            g.admin, task, name if detail.previous is None else str(detail.previous), name
        ),
    )


@pages.get("/contracts/check")
def check() -> str | Response:
    if "run" not in request.args:
        return render_template("check.html", operation=None, ignore="")
    admin, ignore = g.admin, request.args.get("ignore", "")
    return long_operations.page(
        "check.html", lambda meter: gate.check(admin, ignore.split(), meter), ignore=ignore
    )


@actions.post("/contracts/pin")
def pin() -> str | Response:
    task, version = request.args["task"], request.args["version"]
    if "ask" in request.form and (warning := pin_warnings.warning(g.admin, task, version)):
        return _confirmation(f"Pin {task} to version {version}?", warning, "Pin it all the same", task)
    contract_api.pin(g.admin, task, version, _revision())
    return notices.redirect(url_for("pages.contracts", task=task), f"Pinned version {version}.")


@actions.post("/contracts/unpin")
def unpin() -> Response:
    task = request.args["task"]
    contract_api.unpin(g.admin, task, _revision())
    return notices.redirect(url_for("pages.contracts", task=task), "Lifted the pin.")


@actions.post("/contracts/rollback")
def rollback() -> Response:
    """A dry run, until its own page confirms it."""
    admin, task, version, revision = g.admin, request.args["task"], request.args["version"], _revision()
    dry_run = "confirmed" not in request.form
    return long_operations.page(
        "rollback.html",
        lambda meter: downgrade.rollback(
            admin, task, version, dry_run=dry_run, meter=meter, revision=revision
        ),
        task=task,
        version=version,
        dry_run=dry_run,
        warning=pin_warnings.warning(admin, task, version),
        again=_same_action(),
    )


@actions.post("/contracts/forget")
def forget() -> str | Response:
    task, version = request.args["task"], request.args["version"]
    if "confirmed" not in request.form:
        return _confirmation(
            f"Forget version {version} of {task}?",
            "Its stored document is deleted, so that the version can be defined anew. "
            "This is refused while a stored call needs it.",
            f"Forget version {version}",
            task,
            force="Even if a live worker or a recent call suggests that it is in use",
        )
    contract_api.forget(g.admin, task, version, force="force" in request.form)
    return notices.redirect(url_for("pages.contracts"), f"Version {version} of {task} is forgotten.")


@actions.post("/contracts/sync")
def sync() -> str | Response:
    if "confirmed" not in request.form:
        declared = counted(len(contract_api.declared_by(g.admin.app)), "contract")
        return _confirmation(
            f"Sync {declared}?",
            "This stores the contracts of the code that the dashboard was started with, and deploys each "
            "one's current version, even if a newer one is deployed.",
            f"Sync {declared}",
            None,
        )
    synced = contract_api.sync(g.admin)
    return notices.redirect(url_for("pages.contracts"), f"Synced {counted(len(synced), 'contract')}.")


def _revision() -> int | None:
    """That of the policy which the button's page showed."""
    return forms.number("revision", request.args["revision"]) if "revision" in request.args else None


def _same_action() -> str:
    given = {name: request.args.get(name) for name in ("task", "version", "revision")}
    return url_for(str(request.endpoint), **given)  # type: ignore[arg-type]


def _confirmation(
    question: str, consequence: str, button: str, task: str | None, force: str | None = None
) -> str:
    return render_template(
        "contract_change.html",
        question=question,
        consequence=consequence,
        button=button,
        force=force,
        action=_same_action(),
        back=url_for("pages.contracts", task=task),
    )
