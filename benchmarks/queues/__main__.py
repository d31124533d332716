import importlib
import sys

from benchmarks.queues import workload

name, url, action, *numbers = sys.argv[1:]
queue = importlib.import_module(f"benchmarks.queues.{name}")
numbers = [int(number) for number in numbers]
if action in ("install", "work"):
    getattr(queue, action)(url, *numbers)
else:
    queue.produce(url, getattr(workload, action)(*numbers))
