"""What the adapters to Celery may ask of each other. They do not import each other, so they meet here."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeGuard

from celery_workhorse.db.database import Database
from celery_workhorse.db.needs import Need


class ResultBackend(Protocol):
    """The result backend at ``workhorse://``."""

    @property
    def database(self) -> Database: ...

    def chord_body(self, group_id: str) -> Any:
        """The signature of an open chord's body, or None."""

    def chord_needs(self, group_id: str, task_id: str) -> bool:
        """Whether the chord is open, and lacks either this member's result or only its end."""


class DeferrableMessage(Protocol):
    """A message that our broker has delivered."""

    def defer(self, need: Need, limit_seconds: float, *, alike: bool | str = False) -> bool:
        """Block it until a worker comes that meets the need.

        ``alike`` says that all messages of its task and version have that need, or those of them that have
        a header with this value. Returns False if it is to be ended instead: it is revoked, or it has waited
        for the limit and no live worker meets the need.
        """


class LimitableMessage(Protocol):
    """A message that our broker has delivered, for a task with limits."""

    @property
    def slot_keys(self) -> Sequence[str]:
        """The keys of which its claim holds a slot."""

    @property
    def will_run(self) -> bool:
        """False if it was delivered only to be ended."""

    def block_on_limits(self, keys: str) -> None:
        """Hand it back, to wait until a claim can take a slot of each of these keys."""


# These go by the class's bases. A structural check would evaluate properties, and so parse the URL.
def is_our_backend(backend: object) -> TypeGuard[ResultBackend]:
    return ResultBackend in type(backend).__mro__


def is_deferrable(message: object) -> TypeGuard[DeferrableMessage]:
    return DeferrableMessage in type(message).__mro__
