"""A bulk action as a confirmation and a row of short requests.

Each request does a part and answers with the form for the next, so the server keeps nothing, and leaving the
page stops the action between two batches.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from flask import g, render_template, request, url_for
from werkzeug import Response

from celery_workhorse.dashboard import forms, notices
from celery_workhorse.dashboard.formatting import task_url
from celery_workhorse.operations import selections
from celery_workhorse.operations.errors import BadRequest, NextStep, SkippedMessage
from celery_workhorse.operations.operator import Operator, Supervise, supervised
from celery_workhorse.operations.scans import Rows
from celery_workhorse.operations.selections import Selection
from celery_workhorse.operations.text import counted

# A request takes a second or two for this many.
ROWS_PER_REQUEST = 2_000

# A confirmation names so many.
NAMED_ROWS = 10

# The reasons travel in the form, whose size is limited.
_MOST_REASONS = 10
_REASON_CHARACTERS = 400


class Action(NamedTuple):
    # Also the name of its route.
    verb: str
    doing: str
    past: str
    noun: str
    # The page of the list that it acts on.
    section: str


class Done(NamedTuple):
    total: int
    left: int = 0
    reasons: Sequence[SkippedMessage] = ()


def confirmation(
    action: Action,
    selection: Selection,
    filters: Mapping[str, Any],
    ticked: list[int] | None,
    **shown: object,
) -> str:
    address = url_for(
        f"actions.{action.verb}",
        through=selection.through,
        total=selection.total,
        about=None if selection.total_is_exact else 1,
        selected=None if ticked is None else 1,
        row=ticked,
        task_page=request.args.get("task_page"),
        **filters,
        **forms.place(),
    )
    return render_template(
        "confirm.html",
        action=action,
        total=selection.total,
        about=_about(selection),
        filters=filters,
        ticked=ticked,
        address=address,
        back=_way_back(action, filters),
        **shown,
    )


def confirmed(rows: Rows) -> Selection:
    """The set that the confirmation counted, or what the earlier requests have left of it."""
    return Selection(
        rows,
        forms.number("total", request.args.get("total", "0")),
        forms.number("through", request.args.get("through", "")),
        _sent("after"),
        total_is_exact="about" not in request.args,
    )


def advance(
    action: Action, selection: Selection, filters: Mapping[str, Any], work: Callable[[Operator], Done]
) -> Response | str:
    """``work`` gets an operator whose action takes the next part of the selection."""
    part = selections.first_part(g.admin, selection, ROWS_PER_REQUEST)
    supervise = Supervise()
    supervise.confirmed = part
    done = work(supervised(g.admin, supervise))
    counts = {
        "after": part.through,
        "seen": _sent("seen") + part.total,
        "done": _sent("done") + done.total,
        "left": _sent("left") + done.left,
    }
    new_reasons = (one._replace(reason=one.reason[:_REASON_CHARACTERS]) for one in done.reasons)
    reasons = [*_earlier_reasons(), *new_reasons][:_MOST_REASONS]
    back = _way_back(action, filters)
    is_over, dry_run = part.through == selection.through, "dry_run" in request.form
    if is_over and not (counts["left"] or dry_run):
        total = selection.total if selection.total_is_exact else counts["seen"]
        return notices.redirect(back, _outcome(action, counts["done"], total))
    return render_template(
        "progress.html",
        action=action,
        counts=counts,
        total=max(selection.total, counts["seen"]),
        about=_about(selection),
        reasons=reasons,
        reasons_to_send=json.dumps(reasons),
        filters=filters,
        is_over=is_over,
        dry_run=dry_run,
        back=back,
    )


def _outcome(action: Action, done: int, total: int) -> str:
    """It must be true also for the second of two clicks, whose answer is the only one that is seen."""
    gone = "redriven or discarded" if action.section == "dead" else "cancelled, started or ended"
    if not done:
        subject = f"The {action.noun} has" if total == 1 else f"These {action.noun}s have"
        return f"{subject} been {gone} already, so nothing more was done."
    if done > total:
        parts = f"{total:,} as chosen, and {done - total:,} more of the same chord"
        return f"{action.past} {counted(done, action.noun)}: {parts}."
    others = f" The other {total - done:,} had been {gone} already." if done < total else ""
    return f"{action.past} {counted(done, action.noun)}.{others}"


def _about(selection: Selection) -> str:
    return "" if selection.total_is_exact else "about "


def _sent(name: str) -> int:
    return forms.number(name, request.form.get(name, "0"))


def _earlier_reasons() -> list[SkippedMessage]:
    try:
        return [
            SkippedMessage(str(name), str(reason), [NextStep._make(step) for step in steps])
            for name, reason, steps in json.loads(request.form.get("reasons", "[]"))
        ]
    except (TypeError, ValueError):
        raise BadRequest("The request is damaged. Reload the page and try again.") from None


def _way_back(action: Action, filters: Mapping[str, Any]) -> str:
    """To the page on which the action began."""
    if task_id := request.args.get("task_page"):
        return task_url(task_id)
    return url_for(f"pages.{action.section}", **filters, **forms.place())
