"""The dashboard, as a WSGI application. Needs the extra ``dashboard``."""

from celery_workhorse.dashboard.application import create_app

__all__ = ["create_app"]
