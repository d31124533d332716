"""The checks before a deploy: against the stored calls, and against a lock file."""
