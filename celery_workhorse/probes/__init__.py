"""``--probe``: ``/livez`` and ``/readyz`` for a worker or a beat."""
