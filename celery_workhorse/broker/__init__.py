"""The Kombu transport at ``workhorse://``, and its place in a Celery worker."""
