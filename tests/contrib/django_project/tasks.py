import os

from celery import Celery, shared_task
from celery.contrib.django.task import DjangoTask
from django.db import connection, transaction

from celery_workhorse import Contract, ContractTask, Unique, Version

app = Celery("shop")
app.config_from_object("django.conf:settings", namespace="CELERY")


class ShopTask(ContractTask, DjangoTask):
    pass


ORDER = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}


@shared_task(name="ship", base=ShopTask, contract=Contract(Version(1, payload=ORDER)))
def ship(number):
    with connection.cursor() as cursor:
        cursor.execute("SELECT count(*) FROM orders WHERE number = %s", [number])
        return cursor.fetchone()[0]


# Another broker refuses a task that is unique.
@shared_task(
    name="remind", base=ShopTask, unique=None if "TEST_BROKER" in os.environ else Unique(by=["number"])
)
def remind(number, note=""): ...


@shared_task(name="echo")
def echo(value=None):
    return value


@shared_task(name="second_try", bind=True)
@transaction.atomic
def second_try(self):
    if not self.request.retries:
        raise self.retry(countdown=0)
    return self.request.retries
