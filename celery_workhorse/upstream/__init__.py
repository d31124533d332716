"""Helpers that touch the private parts of Celery and Kombu."""
