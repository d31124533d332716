"""The workers of a chaos run, and the faults that it can inflict."""

import contextlib
import signal
import threading
import time

import psutil
import psycopg

from tests.support import wait_until
from tests.system.chaos.tasks import MODULE
from tests.system.faults.servers import drop_connections, require_standby

POOLS = ("prefork", "prefork", "threads", "gevent")
FAULTS = ("kill_worker", "kill_child", "stop_worker", "drop_connections", "crash_server", "stall_standby")


class FaultInjector:
    """A fault returns while its damage lasts, so that the next one can land on top of it."""

    def __init__(self, site, server, random, lease_seconds):
        self._site = site
        self._server = server
        self._random = random
        self._lease_seconds = lease_seconds
        self._timers = []
        self.workers = [self._start(number, wait=True) for number in range(len(POOLS))]

    def _start(self, number, *, wait):
        arguments = (f"--pool={POOLS[number]}", f"--hostname=chaos{number}@test", "--loglevel=WARNING")
        return self._site.worker(MODULE, *arguments, wait=wait)

    def _is_ready(self, worker):
        return (self._site.folder / worker.hostname.replace("@test", ".ready")).exists()

    def kill_worker(self):
        number = self._random.randrange(len(POOLS))
        assert self.workers[number].alive, "A worker has ended by itself."
        self.workers[number].kill()
        self.workers[number] = self._start(number, wait=False)

    def kill_child(self):
        """False until a prefork worker is ready: Celery gives up when a child dies during its start."""
        ready = [worker for worker in self.workers[:2] if self._is_ready(worker)]
        children = [child for worker in ready for child in psutil.Process(worker.pid).children()]
        with contextlib.suppress(psutil.NoSuchProcess):
            if children:
                children[-1].kill()
                return True
        return False

    def stop_worker(self):
        """For half a lease to three leases."""
        worker = self._random.choice(self.workers)
        worker.signal_all(signal.SIGSTOP)
        self._later(self._random.uniform(0.5, 3), lambda: worker.signal_all(signal.SIGCONT))

    def stall_standby(self):
        """Commits wait for half a lease to two leases. The deadline is one."""

        def resume():
            with contextlib.suppress(psycopg.OperationalError):
                require_standby(self._site, "")
                return True

        require_standby(self._site, "stalled")
        self._later(self._random.uniform(0.5, 2), lambda: wait_until(resume, 120))

    def _later(self, leases, action):
        self._timers.append(threading.Timer(leases * self._lease_seconds, action))
        self._timers[-1].start()

    def drop_connections(self):
        drop_connections(self._site)

    def crash_server(self):
        self._server.stop("immediate")
        time.sleep(self._random.uniform(0, 2))
        self._server.start()

    def close(self):
        for timer in self._timers:
            timer.join()
