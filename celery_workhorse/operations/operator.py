"""``Operator``: what the commands can do, for programs."""

import contextlib
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar

from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.db.url import SCHEME, is_workhorse_url
from celery_workhorse.operations import filters as shared_filters
from celery_workhorse.operations import paging, selections
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.dead_letters import dead_letters
from celery_workhorse.operations.dead_letters import redrive as redriving
from celery_workhorse.operations.erasure import erasure
from celery_workhorse.operations.errors import BadRequest, NotFound
from celery_workhorse.operations.holding import pauses as holding
from celery_workhorse.operations.selections import Progress, Selection
from celery_workhorse.operations.tasks import cancel as cancelling
from celery_workhorse.operations.tasks import run_now as making_due
from celery_workhorse.operations.tasks import task_detail, tasks
from celery_workhorse.operations.text import parse_since

if TYPE_CHECKING:
    from typing_extensions import Unpack

F = TypeVar("F", bound=shared_filters.Filter)

TaskId = str | uuid.UUID | int

_PAGE = 1000


class Filters(TypedDict, total=False):
    task: str | None
    queue: str | None
    version: str | int | None
    release: str | int | None
    tags: Mapping[str, object] | None
    # A time with its zone, or text as the commands take it.
    since: datetime | str | None
    until: datetime | str | None


class TaskFilters(Filters, total=False):
    state: str | None


class DeadLetterFilters(Filters, total=False):
    reason: str | None
    error: str | None
    text: str | None


class Supervise:
    """Is around an action on many rows. A command asks its user there, and shows progress."""

    # Whether the user is asked to confirm the count.
    asks = False

    # Rows that a page has had counted and confirmed. The action takes these, and counts none of its own.
    confirmed: Selection | None = None

    def __call__(self, selection: Selection, *, dry_run: bool) -> contextlib.AbstractContextManager[Progress]:
        return contextlib.nullcontext(int)


class Operator:
    """Finds tasks and acts on them, as ``celery workhorse`` does. It needs none of the tasks' code.

    What it returns is redacted, and each action is audited under ``actor``.
    """

    def __init__(self, app_or_url: Any, actor: str | None = None) -> None:
        if isinstance(app_or_url, Admin):
            admin = app_or_url
        elif isinstance(app_or_url, str) and is_workhorse_url(app_or_url):
            admin = Admin.at(app_or_url)
        elif hasattr(app_or_url, "conf") and is_workhorse_url(app_or_url.conf.broker_write_url):
            admin = Admin.of(app_or_url)
        else:
            raise ConfigurationError(f"Operator takes a {SCHEME} URL, or a Celery app whose broker is one.")
        self._admin = admin if actor is None else admin.acting_as(str(actor))
        self._supervise = Supervise()

    def tasks(self, *, limit: int | None = None, **filters: "Unpack[TaskFilters]") -> list[tasks.Task]:
        """All that match, or the first ``limit``. Without a ``state``, those that have not ended."""
        chosen, after = _filter(tasks.Filter, filters), None
        found: list[tasks.Task] = []
        while (wanted := _PAGE if limit is None else min(_PAGE, limit - len(found))) > 0:
            page = tasks.page(self._admin, chosen, paging.Position(after, limit=wanted, counts=False))
            found += page.tasks
            if (after := page.next) is None:
                break
        return found

    def task(self, task_id: TaskId, *, search_all: bool = False) -> task_detail.TaskDetail:
        """Its payload, attempts, outcome and canvas. Raises ``NotFound``."""
        (text,) = _texts([task_id])
        try:
            return task_detail.show(self._admin, text, search_all=search_all)
        except NotFound as error:
            if error.searched_all:
                raise
        # A program takes the error to mean that there is no such task.
        return task_detail.show(self._admin, text, search_all=True)

    def cancel(
        self, *ids: TaskId, all: bool = False, dry_run: bool = False, **filters: "Unpack[TaskFilters]"
    ) -> int:
        """Returns how many. A filter leaves running tasks alone, unless its state is "running" or "any"."""
        admin, chosen = self._admin, _chosen(tasks.Filter, ids, all, filters)
        if ids:
            found = cancelling.find(admin, _texts(ids))
            if not dry_run:
                cancelling.cancel_ids(admin, [str(task.id) for task in found])
            return len(found)
        selection = self._supervise.confirmed or selections.select(admin, cancelling.rows_of(chosen))
        with self._supervise(selection, dry_run=dry_run) as progress:
            if dry_run or not selection.total:
                return selection.total
            if self._supervise.asks:
                cancelling.require_no_more(admin, selection)
            return cancelling.cancel(admin, chosen, selection, progress)

    def redrive(
        self,
        *ids: TaskId,
        all: bool = False,
        detached: bool = False,
        resume_chord: bool = False,
        dry_run: bool = False,
        **filters: "Unpack[DeadLetterFilters]",
    ) -> redriving.Report:
        """Send dead letters again as they were. The report says why any is left."""
        if detached and resume_chord:
            raise BadRequest("Give either detached or resume_chord, and not both.")
        selection = self._dead_letters(ids, all, filters)
        with self._supervise(selection, dry_run=dry_run) as progress:
            return redriving.redrive(
                self._admin,
                selection,
                detached=detached,
                resume_chord=resume_chord,
                dry_run=dry_run,
                progress=progress,
            )

    def discard(
        self, *ids: TaskId, all: bool = False, dry_run: bool = False, **filters: "Unpack[DeadLetterFilters]"
    ) -> int:
        """Delete dead letters for good. Returns how many."""
        selection = self._dead_letters(ids, all, filters)
        with self._supervise(selection, dry_run=dry_run) as progress:
            return selection.total if dry_run else dead_letters.discard(self._admin, selection, progress)

    def pause(
        self,
        *,
        task: str | None = None,
        tags: Mapping[str, object] | None = None,
        duration: timedelta | float | str | None = None,
    ) -> holding.Pause:
        """From now on no worker starts a call of this task that has these tags. Running ones finish.

        It lasts until ``resume``, or for ``duration``: a timedelta, seconds, or text such as "15m".
        """
        return holding.pause(self._admin, _filter(tasks.Filter, {"task": task, "tags": tags}), duration)

    def resume(self, *, task: str | None = None, tags: Mapping[str, object] | None = None) -> bool:
        """End the pause that has the same filter. False if there is none."""
        return holding.resume(self._admin, _filter(tasks.Filter, {"task": task, "tags": tags}))

    def pauses(self) -> list[holding.Pause]:
        """Those that are in force, the oldest first."""
        return holding.in_force(self._admin)

    def run_now(
        self, *ids: TaskId, all: bool = False, dry_run: bool = False, **filters: "Unpack[TaskFilters]"
    ) -> int:
        """Make scheduled calls and retries due at once. Returns how many."""
        admin, chosen = self._admin, _chosen(tasks.Filter, ids, all, filters)
        chosen = making_due.with_ids(admin, _texts(ids)) if ids else chosen
        selection = self._supervise.confirmed or selections.select(admin, making_due.rows_of(chosen))
        with self._supervise(selection, dry_run=dry_run) as progress:
            return selection.total if dry_run else making_due.run_now(admin, selection, progress)

    def erase(
        self, tags: Mapping[str, object], *, dry_run: bool = False, progress: Progress | None = None
    ) -> erasure.Erasure:
        """Delete all that is stored of the tasks with this one tag. Repeat it until none is ``running``.

        ``progress`` is called with the number of rows in each batch.
        """
        checked = shared_filters.checked_tags(tags)
        return (
            erasure.count(self._admin, checked)
            if dry_run
            else erasure.erase(self._admin, checked, progress or int)
        )

    def _dead_letters(self, ids: Sequence[TaskId], everything: bool, filters: Mapping[str, Any]) -> Selection:
        chosen = _chosen(dead_letters.Filter, ids, everything, filters)
        return self._supervise.confirmed or dead_letters.choose(
            self._admin, dead_letters.with_ids(_texts(ids)) if ids else chosen
        )


def supervised(admin: Admin, supervise: Supervise) -> Operator:
    operator = Operator(admin)
    operator._supervise = supervise
    return operator


def _texts(ids: Sequence[object]) -> list[str]:
    for one in ids:
        if not isinstance(one, TaskId):
            raise BadRequest(f"A task's id is text, a UUID or a number, and not a {type(one).__name__}.")
    return [str(one) for one in ids]


def _chosen(kind: type[F], ids: Sequence[TaskId], everything: bool, given: Mapping[str, Any]) -> F:
    """So that a filter which happens to be None or empty cannot select everything."""
    chosen = _filter(kind, given)
    if bool(ids) + everything + bool(chosen.named()) != 1:
        raise BadRequest("Say which tasks in one way: by their ids, by filters, or with all=True.")
    return chosen


def _filter(kind: type[F], given: Mapping[str, Any]) -> F:
    known = (TaskFilters if kind is tasks.Filter else DeadLetterFilters).__annotations__
    fields: dict[str, Any] = {}
    for name, value in given.items():
        if name not in known:
            raise TypeError(f"{name!r} is not a filter here. They are: {', '.join(known)}.")
        if value is None:
            continue
        if name == "tags":
            fields[name] = shared_filters.checked_tags(value)
        elif name in ("since", "until"):
            fields[name] = parse_since(value.isoformat() if isinstance(value, datetime) else str(value))
        elif isinstance(value, str | int):
            fields[name] = str(value)
        else:
            raise BadRequest(f"The {name} must be text, and not a {type(value).__name__}.", field=name)
    return kind(**fields)
