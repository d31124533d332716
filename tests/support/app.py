"""What a worker process loads: the app that the test described in the environment."""

import gc
import os
import pickle

from celery import signals

from tests.support.site import DESCRIPTION, READY_FILE, build_app

if not gc.isenabled():
    gc.freeze()
    gc.enable()

app = build_app(*pickle.loads(bytes.fromhex(os.environ[DESCRIPTION])))
# A spawned child gets only the settings, and finds the tasks by importing what they name.
app.conf.imports = [*app.conf.imports, __name__]
app.set_default()


@signals.worker_ready.connect
@signals.beat_init.connect
def announce(**_):
    open(os.environ[READY_FILE], "w").close()
