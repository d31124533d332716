"""The routes that list dead letters and act on them."""

from flask import g, render_template, request
from werkzeug import Response

from celery_workhorse.dashboard import bulk, forms, list_filters
from celery_workhorse.dashboard.blueprints import actions, pages
from celery_workhorse.operations import selections
from celery_workhorse.operations.dead_letters import chord_effects, dead_letters
from celery_workhorse.operations.errors import BadRequest
from celery_workhorse.operations.holding import held_keys
from celery_workhorse.operations.operator import Operator
from celery_workhorse.operations.selections import Selection

_FILTERS = ("reason", "error", "text")

_MOST_GROUPS = 10

_ACTIONS = {
    "redrive": bulk.Action("redrive", "Redriving", "Redrove", "dead letter", "dead"),
    "discard": bulk.Action("discard", "Discarding", "Discarded", "dead letter", "dead"),
}


def _filter() -> dead_letters.Filter:
    if (ticked := forms.selected_rows()) is not None:
        return dead_letters.Filter(letter_ids=ticked)
    return dead_letters.Filter(**list_filters.fields(list_filters.read(*_FILTERS)))


@pages.get("/dead")
def dead() -> tuple[str, int]:
    filters = list_filters.read(*_FILTERS)
    page = groups = problem = None
    try:
        chosen = _filter()
        if action := _ACTIONS.get(request.args.get("confirm", "")):
            return _confirmation(action, chosen, list_filters.with_fixed_times(filters, chosen)), 200
        page = dead_letters.page(g.admin, chosen, forms.position())
        groups = dead_letters.groups(g.admin, chosen, _MOST_GROUPS, quick=True)
    except BadRequest as error:
        if error.field is None:
            raise
        problem = error
    html = render_template(
        "dead.html",
        page=page,
        groups=groups,
        problem=problem,
        filters=filters,
        reasons=dead_letters.REASONS,
    )
    return html, 400 if problem else 200


def _confirmation(action: bulk.Action, chosen: dead_letters.Filter, filters: list_filters.Query) -> str:
    ticked = forms.selected_rows()
    if (task_id := request.args.get("id")) is not None:
        selection = dead_letters.choose(g.admin, dead_letters.with_ids([task_id]))
        ticked = selections.first_ids(g.admin, selection, bulk.NAMED_ROWS)
    else:
        selection = selections.select(g.admin, dead_letters.rows_of(g.admin, chosen), quick=True)
    named = dead_letters.by_row(g.admin, selections.first_ids(g.admin, selection, bulk.NAMED_ROWS))
    effects = chord_effects.of(g.admin, selection)
    on_order = held_keys.effect_of_discard(g.admin, selection) if action.verb == "discard" else None
    return bulk.confirmation(
        action, selection, filters, ticked, named=named, effects=effects, on_order=on_order
    )


def _confirmed() -> Selection:
    if (task_id := request.args.get("id")) is not None:
        return dead_letters.choose(g.admin, dead_letters.with_ids([task_id]))
    return bulk.confirmed(dead_letters.rows_of(g.admin, _filter()))


@actions.post("/dead/redrive")
def redrive() -> Response | str:
    chords = request.form.get("chords")

    def work(operator: Operator) -> bulk.Done:
        report = operator.redrive(
            all=True,
            detached=chords == "detach",
            resume_chord=chords == "resume",
            dry_run="dry_run" in request.form,
        )
        return bulk.Done(*report)

    return bulk.advance(_ACTIONS["redrive"], _confirmed(), list_filters.read(*_FILTERS), work)


@actions.post("/dead/discard")
def discard() -> Response | str:
    def work(operator: Operator) -> bulk.Done:
        return bulk.Done(operator.discard(all=True))

    return bulk.advance(_ACTIONS["discard"], _confirmed(), list_filters.read(*_FILTERS), work)
