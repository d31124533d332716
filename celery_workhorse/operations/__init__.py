"""Redacted reads and audited actions: the one API behind the commands and the dashboard.

Each module's functions take an ``Admin`` and return named tuples whose fields are what ``--json`` prints.
"""
