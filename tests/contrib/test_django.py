import json
import os
import subprocess
import sys

import psycopg
import pytest

from celery_workhorse.contrib.django import database_url as url_of
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.db.url import connection_parameters, mask
from tests.support import libpq_url
from tests.support.site import ROOT, Process

PROJECT = "tests.contrib.django_project"
POSTGRESQL = "django.db.backends.postgresql"


def database_settings(url):
    parameters = connection_parameters(url)
    fields = {name.upper(): parameters[name] for name in ("user", "host", "port")}
    return {"ENGINE": POSTGRESQL, "NAME": parameters["dbname"], "ATOMIC_REQUESTS": True, **fields}


@pytest.fixture
def environment(site):
    cache = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    return {
        **os.environ,
        **site.environment,
        "DJANGO_SETTINGS_MODULE": f"{PROJECT}.settings",
        "TEST_DATABASES": json.dumps({"default": database_settings(site.url), "cache": cache}),
        "TEST_APPS": json.dumps(["celery_workhorse.contrib.django"]),
    }


def run_scenario(scenario, environment):
    command = [sys.executable, "-m", f"{PROJECT}.scenarios", scenario]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "scenario",
    [
        "atomic_blocks_and_savepoints",
        "a_rollback_frees_a_unique_key",
        "django_task_and_namespaced_settings",
        "asynchronous_code",
        "a_failed_statement_is_djangos_error_and_dooms_the_block",
    ],
)
def test_with_the_app_installed_enqueues_follow_atomic(scenario, environment):
    run_scenario(scenario, environment)


def test_the_same_holds_on_psycopg2(environment):
    run_scenario("on_psycopg2", {**environment, "TEST_DRIVER": "psycopg2"})


def test_without_the_app_only_publish_on_joins(environment):
    run_scenario("without_the_app_only_publish_on_joins", {**environment, "TEST_APPS": "[]"})


def test_with_the_app_installed_redis_is_refused_inside_atomic(environment, redis_url):
    run_scenario("another_broker", {**environment, "TEST_BROKER": redis_url})


def test_djangos_test_runner_gets_a_broker_in_its_own_database(site, environment):
    command = [sys.executable, "-m", "django", "test", f"{PROJECT}.cases"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    assert "Ran 3 tests" in done.stderr
    assert site.query("SELECT FROM pg_namespace WHERE nspname IN ('jobs', 'workhorse_test')") == []


def test_a_worker_sees_the_rows_of_the_request_and_retries_out_of_a_rollback(site, environment):
    command = [sys.executable, "-m", "celery", "-A", f"{PROJECT}.tasks", "worker", "-c1", "--without-mingle"]
    site.processes.append(Process(command, environment, site.folder / "worker.log"))
    run_scenario("requests_and_a_worker", environment)


@pytest.mark.parametrize("host", ["db.example", "/var/run/my socket", "::1", "one,two"])
def test_the_url_carries_awkward_values_and_only_libpqs_options(host):
    password = "p@ss:/?&%;#= +ü"
    options = {"sslmode": "require", "options": "-c a=b", "pool": True, "isolation_level": 3}
    database = {"NAME": "my/shop", "USER": "a@b", "PASSWORD": password, "HOST": host, "PORT": 6432}
    url = url_of({"ENGINE": "django.contrib.gis.db.backends.postgis", "OPTIONS": options, **database})
    assert connection_parameters(url) == {
        "dbname": "my/shop",
        "user": "a@b",
        "password": password,
        "host": host,
        "port": "6432",
        "sslmode": "require",
        "options": "-c a=b",
    }
    assert ";" not in url
    assert "p%40ss" not in mask(url)


def test_blank_fields_are_left_to_libpq():
    blank = {"ENGINE": POSTGRESQL, "USER": "", "PASSWORD": "", "HOST": "", "PORT": ""}
    assert url_of({**blank, "NAME": "shop"}) == "workhorse:///shop"
    assert connection_parameters(url_of({**blank, "OPTIONS": {"service": "shop"}})) == {"service": "shop"}


def test_the_url_assumes_the_role_that_django_does(site):
    site.query('CREATE ROLE "shop owner"')
    url = url_of({**database_settings(site.url), "OPTIONS": {"assume_role": "shop owner"}})
    with psycopg.connect(libpq_url(url)) as connection:
        assert connection.execute("SELECT current_user").fetchone() == ("shop owner",)


@pytest.mark.parametrize(
    ("database", "cause"),
    [
        ({"ENGINE": "django.db.backends.sqlite3", "NAME": "db"}, "needs PostgreSQL"),
        ({"default": {"ENGINE": POSTGRESQL, "NAME": "shop"}}, "one entry of DATABASES"),
        ("default", "one entry of DATABASES"),
        ({"ENGINE": POSTGRESQL}, "neither a NAME nor a service"),
    ],
)
def test_what_is_no_postgresql_database_is_refused(database, cause):
    with pytest.raises(ConfigurationError, match=cause):
        url_of(database)
