"""Versioned task contracts, a PostgreSQL broker and a PostgreSQL result backend for Celery."""
