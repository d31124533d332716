"""For Django's own test runner."""

from django.db import connection, transaction
from django.test import TestCase, TransactionTestCase

from celery_workhorse.contrib.django import database_url
from celery_workhorse.testing import Broker
from tests.contrib.django_project.tasks import app, second_try, ship


class Uncommitted(TestCase):
    def test_an_enqueue_is_seen(self):
        with Broker(app, database_url(connection.settings_dict)) as broker:
            ship.delay(1)
            broker.assert_enqueued(ship, number=1)

    test_the_next_test_starts_empty = test_an_enqueue_is_seen


class Committed(TransactionTestCase):
    def test_tasks_run(self):
        with Broker(app, database_url(connection.settings_dict)) as broker:
            with transaction.atomic():
                result = second_try.delay()
            broker.drain()
            assert result.get(timeout=30) == 1
