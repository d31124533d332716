"""Why an operator's request was not carried out."""

from celery_workhorse.contracts.errors import WorkhorseError


class BadRequest(WorkhorseError):
    """A filter or a cursor that cannot work."""


class NotFound(WorkhorseError):
    """No such task, queue or contract."""


class Refused(WorkhorseError):
    """The action would do harm. Nothing was changed."""
