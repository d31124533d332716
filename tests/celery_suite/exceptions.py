"""The tests of Celery's suite that cannot pass here, each with its reason. docs/moving.md lists them too."""

EXCEPTIONS = {}
