import pytest

from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.db.options import Options


@pytest.mark.parametrize(
    ("typo", "meant"),
    [("lease_second", "lease_seconds"), ("POLL_SECONDS", "poll_seconds"), ("shema", "schema")],
)
def test_a_near_miss_is_named(typo, meant):
    with pytest.raises(ConfigurationError, match=f"Did you mean '{meant}'"):
        Options.parse({typo: 1})


def test_the_options_of_kombu_and_of_other_brokers_pass():
    leftovers = ["visibility_timeout", "max_retries", "priority_steps", "polling_interval", "confirm_publish"]
    assert Options.parse(dict.fromkeys(leftovers, 1)) == Options()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("schema", 'a"; DROP'),
        ("schema", ""),
        ("lease_seconds", 0),
        ("lease_seconds", "30"),
        ("poll_seconds", float("nan")),
        ("max_deliveries", 1.5),
        ("notify", "false"),
        ("priority_order", "highest"),
    ],
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(ConfigurationError, match=f"The option {name} must be"):
        Options.parse({name: value})
