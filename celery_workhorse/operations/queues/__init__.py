"""The state of the queues and their workers, and pausing a queue."""
