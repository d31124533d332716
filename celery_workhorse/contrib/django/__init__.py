"""Django. In ``INSTALLED_APPS``, this makes each enqueue inside ``atomic()`` join that transaction."""

from celery_workhorse.contrib.django.url import database_url

__all__ = ["database_url"]
