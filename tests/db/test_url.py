import pytest

from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.db.url import connection_parameters, mask


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("workhorse://", {}),
        (
            "workhorse://app:p%40ss@db:6432/shop",
            {"user": "app", "password": "p@ss", "host": "db", "port": "6432", "dbname": "shop"},
        ),
        (
            "workhorse://a:1,b:2/shop?sslmode=require",
            {"host": "a,b", "port": "1,2", "dbname": "shop", "sslmode": "require"},
        ),
        ("workhorse:///shop?host=/run/postgresql", {"host": "/run/postgresql", "dbname": "shop"}),
        ("workhorse://[::1]/shop", {"host": "::1", "dbname": "shop"}),
    ],
)
def test_a_url_takes_what_libpq_takes(url, expected):
    assert connection_parameters(url) == expected


@pytest.mark.parametrize(
    "url",
    [
        "workhorse://app:canary@db/shop",
        "workhorse://app:can@ary@a:1,b:2/shop",
        "workhorse://app:can?ary@db/shop",
        "workhorse://app:can/ary@db/shop",
        "workhorse://db/shop?password=canary&sslmode=require",
        "workhorse:///shop?sslmode=require&sslpassword=canary",
    ],
)
def test_a_masked_url_has_no_password(url):
    assert "can" not in mask(url)
    assert "ary" not in mask(url)
    assert "/shop" in mask(url)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("workhorse://app:canary%zz@db/shop", "percent-encoded"),
        ("workhorse://app:x@canary@db/shop", "host or port"),
        ("workhorse://app:canary/x@db/shop", "host or port"),
        ("workhorse://app:canary@db/shop?ssl_mode=require", "ssl_mode"),
        ("postgresql://app:canary@db/shop", "must start with workhorse://"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(url, cause):
    with pytest.raises(ConfigurationError, match=cause) as raised:
        connection_parameters(url)
    assert "canary" not in str(raised.value)
    assert raised.value.__context__ is None


@pytest.mark.parametrize("password", ["can[ar]y", "can[ary", "canar]y"])
def test_a_password_with_brackets_is_taken_and_never_shown(site, password):
    url = site.url.replace("//postgres@", f"//postgres:{password}@")
    app = site.app(broker_url=url, result_backend=url)

    assert app.send_task("echo").state == "PENDING"
    assert site.count("message") == 1
    shown = app.bugreport() + app.connection().as_uri()
    assert ("postgres:**" in shown, password in shown) == (True, False)
