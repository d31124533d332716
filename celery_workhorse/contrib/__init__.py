"""Integrations with other libraries. None of them is needed to import the package."""
