"""Each run appends its task's id to one file, outside the database under test."""

import os
import time
from pathlib import Path

MODULE = __name__

# Lines of one length, so that the file's size counts the runs.
LINE_BYTES = 40


def trace_file(folder):
    return Path(folder, "chaos.runs")


def register(app):
    def trace(task):
        descriptor = os.open(trace_file(app.conf.test_folder), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(descriptor, f"{task.request.id:{LINE_BYTES - 1}}\n".encode())
        os.close(descriptor)

    @app.task(name="work", bind=True)
    def work(self, value, seconds=0):
        trace(self)
        if seconds:
            time.sleep(seconds)
        return value

    @app.task(name="body", bind=True)
    def body(self, values):
        trace(self)
        return values
