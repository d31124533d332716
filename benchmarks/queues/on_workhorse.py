from benchmarks.queues import workload


def register(app):
    @app.task(name="work")
    def work(order_id, **_):
        workload.run(order_id)
        return {"ok": True}


def produce(url, calls):
    # Imported here, since it builds the app by calling register. The app has the URL already.
    from tests.support.app import app

    task = app.tasks["work"]
    for arguments in calls:
        task.delay(**arguments)
