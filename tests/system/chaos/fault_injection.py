"""The workers of a chaos run, and the faults that it can inflict."""

import contextlib
import signal
import threading
import time

import celery
import psutil
import psycopg

from tests.support import wait_until
from tests.system.chaos.tasks import MODULE, TIMED_QUEUE
from tests.system.faults.servers import drop_connections, require_passwords, require_standby

POOLS = ("prefork", "prefork", "threads", "gevent")
FAULTS = (
    *("kill_worker", "kill_child", "stop_worker", "drop_connections", "crash_server", "stall_standby"),
    *("change_password", "step_clock", "deploy"),
)

# For every task but those that hang. No fault may use it up.
_TIME_LIMIT_SECONDS = 60


class FaultInjector:
    """A fault returns while its damage lasts, so that the next one can land on top of it."""

    def __init__(self, site, server, random, lease_seconds):
        self._site = site
        self._server = server
        self._random = random
        self._lease_seconds = lease_seconds
        self._timers = []
        self._draining = []
        self._clock_step = 0
        self._password_file = site.folder / "passwords"
        self._password_is_stale = False
        self._give_password("first")
        site.query("CREATE ROLE app LOGIN SUPERUSER PASSWORD 'first'")
        require_passwords(server)
        site.environment["PGPASSFILE"] = str(self._password_file)
        self.workers = [self._start(number, wait=True) for number in range(len(POOLS))]

    def _start(self, number, *, wait):
        pool, url = POOLS[number], self._site.url.replace("postgres@", "app@")
        arguments = [f"--pool={pool}", f"--hostname=chaos{number}@test", "--loglevel=WARNING"]
        if pool != "threads":
            arguments += [f"--queues=celery,{TIMED_QUEUE}", f"--time-limit={_TIME_LIMIT_SECONDS}"]
        settings = {"broker_url": url, "result_backend": url}
        if number == 1 and celery.VERSION >= (5, 7):
            settings["worker_pool_start_method"] = "spawn"
        return self._site.worker(MODULE, *arguments, wait=wait, **settings)

    def _is_ready(self, worker):
        return (self._site.folder / worker.hostname.replace("@test", ".ready")).exists()

    def kill_worker(self):
        """False while the new worker would be refused, and exit."""
        if self._password_is_stale:
            return False
        number = self._random.randrange(len(POOLS))
        assert self.workers[number].alive, "A worker has ended by itself."
        self.workers[number].kill()
        self.workers[number] = self._start(number, wait=False)
        return True

    def deploy(self):
        """SIGTERM, with the new worker beside the old. False until a worker has started, and handles that."""
        number = self._random.randrange(len(POOLS))
        if self._password_is_stale or not self._is_ready(self.workers[number]):
            return False
        self.workers[number].popen.terminate()
        self._draining.append(self.workers[number])
        self.workers[number] = self._start(number, wait=False)
        return True

    def kill_child(self):
        """False until a prefork worker is ready: Celery gives up when a child dies during its start."""
        ready = [worker for worker in self.workers[:2] if self._is_ready(worker)]
        children = [child for worker in ready for child in psutil.Process(worker.pid).children()]
        with contextlib.suppress(psutil.NoSuchProcess):
            # A worker that spawns also has a process that tracks its semaphores.
            if children := [child for child in children if "_tracker" not in " ".join(child.cmdline())]:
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

    def change_password(self):
        """The workers learn the new one half a lease to two leases later. False while one is starting."""
        if self._password_is_stale or not all(map(self._is_ready, self.workers)):
            return False
        password, self._password_is_stale = f"password{self._random.randrange(10**6)}", True
        self._site.query(f"ALTER ROLE app PASSWORD '{password}'")
        # So that about half of the processes must log in again.
        self._site.query(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'app' AND pid % 2 = 0"
        )
        self._later(self._random.uniform(0.5, 2), lambda: self._give_password(password))
        return True

    def _give_password(self, password):
        new = self._password_file.with_suffix(".new")
        new.touch(0o600)
        new.write_text(f"*:*:*:app:{password}\n")
        new.replace(self._password_file)
        self._password_is_stale = False

    def step_clock(self):
        """Forward by one to seven leases, and the next time back."""
        self._clock_step = (
            -self._clock_step
            if self._clock_step > 0
            else (round(self._random.uniform(1.2, 7) * self._lease_seconds))
        )
        self._server.step_clock(self._clock_step)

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
        for worker in self._draining:
            worker.popen.wait(120)
