"""The result backend at ``workhorse://``."""
