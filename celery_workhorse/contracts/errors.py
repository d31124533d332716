"""The errors that users catch."""


class WorkhorseError(Exception):
    """Base of every error that this package raises."""
