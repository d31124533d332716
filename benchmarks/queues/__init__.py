"""One module for each queue of the part ``postgres-queues``.

Each has ``produce(url, calls)``. Those of other projects run in an environment of their own, and also have
``install(url)`` and ``work(url, concurrency)``.
"""
