"""A Celery worker on our broker: how it starts each task, and the one way in which it ends it."""
