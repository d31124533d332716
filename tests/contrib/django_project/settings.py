import json
import os

from celery_workhorse.contrib.django import database_url
from tests.contrib.django_project.drivers import use_psycopg2

if os.environ.get("TEST_DRIVER") == "psycopg2":
    use_psycopg2()

SECRET_KEY = "only for tests"
DEBUG = True
ALLOWED_HOSTS = ["testserver"]
ROOT_URLCONF = "tests.contrib.django_project.views"
DATABASES = json.loads(os.environ["TEST_DATABASES"])
INSTALLED_APPS = json.loads(os.environ["TEST_APPS"])

CELERY_BROKER_URL = os.environ.get("TEST_BROKER") or database_url(DATABASES["default"])
CELERY_RESULT_BACKEND = database_url(DATABASES["default"])
CELERY_BROKER_TRANSPORT_OPTIONS = {"schema": "jobs"}
CELERY_WORKHORSE_MAX_PAYLOAD_BYTES = 500
