import os

from celery import Celery

DATABASE_URL = os.environ["DATABASE_URL"]

# The shop's own database is also its broker and its result backend.
url = DATABASE_URL.replace("postgresql://", "workhorse://", 1)
app = Celery(
    "shop", broker=url, backend=url, include=["shop.exports", "shop.points", "shop.refunds", "shop.tasks"]
)
app.conf.update(task_acks_late=True, result_extended=True)
