import procrastinate

from benchmarks.queues import workload


async def _work(order_id, **_):
    await workload.run_async(order_id)


def _app(connector):
    app = procrastinate.App(connector=connector)
    app.task(name="work")(_work)
    return app


def install(url):
    with _app(procrastinate.SyncPsycopgConnector(conninfo=url)).open() as app:
        app.schema_manager.apply_schema()


def produce(url, calls):
    with _app(procrastinate.SyncPsycopgConnector(conninfo=url)).open() as app:
        task = app.tasks["work"]
        for arguments in calls:
            task.defer(**arguments)


def work(url, concurrency):
    # A connection for each task that ends, and one to fetch, so that none waits for the pool.
    connector = procrastinate.PsycopgConnector(conninfo=url, min_size=concurrency + 1)
    _app(connector).run_worker(concurrency=concurrency)
