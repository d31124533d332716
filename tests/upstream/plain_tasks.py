"""A worker's code that has loaded the package, on an app that has not opted in."""

import celery_workhorse


def register(app):
    assert celery_workhorse.Contract

    @app.task(name="login", bind=True)
    def login(self, user, password):
        if not self.request.retries:
            raise self.retry(countdown=0, headers={})
        return {"user": user, "token": password}

    @app.task(name="check")
    def check(password):
        return {"length": len(password), "token": password}

    @app.task(name="count")
    def count(value):
        return len(value)
