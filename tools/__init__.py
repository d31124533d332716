"""Generators of the files that are committed and checked for staleness."""
