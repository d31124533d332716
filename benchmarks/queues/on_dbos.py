"""A workflow with no steps is its cheapest task. With no Conductor key, it connects only to the database."""

import threading

from dbos import DBOS, DBOSClient

from benchmarks.queues import workload

_NAME = "bench"


@DBOS.workflow(name="work")
def _work(order_id, **_):
    workload.run(order_id)
    return {"ok": True}


def _launch(url):
    DBOS(
        config={
            "name": _NAME,
            "system_database_url": url,
            "application_version": "1",
            "enable_otlp": False,
            "log_level": "WARNING",
        }
    )
    DBOS.launch()


def install(url):
    _launch(url)
    DBOS.destroy()


def produce(url, calls):
    client = DBOSClient(system_database_url=url, application_name=_NAME)
    for arguments in calls:
        client.enqueue({"queue_name": _NAME, "workflow_name": "work"}, **arguments)
    client.destroy()


def work(url, concurrency, polling_ms):
    _launch(url)
    DBOS.register_queue(_NAME, worker_concurrency=concurrency, polling_interval_sec=polling_ms / 1000)
    threading.Event().wait()
