"""A private PostgreSQL server, for development and tests."""

from celery_workhorse.embedded.binaries import EmbeddedError
from celery_workhorse.embedded.server import Server

__all__ = ["EmbeddedError", "Server"]
