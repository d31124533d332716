"""Versions, schemas, binding, migration, size and redaction. Knows no Celery and no database."""
