"""Erasing all that is stored of the tasks with one tag."""
