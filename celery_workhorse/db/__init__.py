"""Connections, schema migrations and every SQL statement."""
