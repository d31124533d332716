"""Every change that this package makes to Celery, Kombu or Flower for the whole process.

There is a table for each time at which patches are applied: ``contracts``, ``broker`` and ``transactions``.
Nothing else may make such a change: tests/upstream/test_patches.py compares those libraries before and after
the import, and runs an app that has not opted in through every row.

A worker's ``Request`` is patched, and not subclassed, because a task's own ``Request`` class or strategy
would go round a subclass and show the arguments.
"""
