import base64
import contextlib
import http.client
import re
import time
import urllib.error
import urllib.request
from types import SimpleNamespace

import pytest
from celery import Celery

from celery_workhorse.dashboard import create_app, guess_limit
from celery_workhorse.dashboard.guess_limit import GUESSES
from celery_workhorse.db.errors import ConfigurationError
from tests.dashboard.serving import serve
from tests.support import wait_until
from tests.support.operating import Console, url_only

PIN = "/contracts/pin?task=mail.send&version=1"


def client_of(site, **options):
    return create_app(site.url, **{"password": None, **options}).test_client()


def token_of(client, **request):
    page = client.get("/contracts?task=mail.send", **request).text
    return {"csrf_token": re.search('name="csrf_token" value="(.+?)"', page)[1]}


def pins(site):
    return site.query("SELECT actor FROM workhorse.audit WHERE action = 'pin'")


def test_it_answers_only_to_loopback_and_to_the_names_that_it_was_given(site, app):
    client = client_of(site, allowed_hosts=["Jobs.Example:8443"])

    def status(host):
        return client.get("/workers", environ_overrides={"HTTP_HOST": host}).status_code

    assert {status(host) for host in ("localhost:1", "127.0.0.1", "[::1]:80", "jobs.example")} == {200}
    others = ("other.example", "localhost.other.example", "other.example@localhost", "[", "")
    assert {status(host) for host in others} == {400}


def test_with_a_password_every_route_needs_it_and_the_audit_has_the_name(site, app):
    client = client_of(site, password="sésame")
    for path in ("/", "/metrics", "/static/dashboard.css", "/missing"):
        for given in ({}, {"auth": ("ann", "sesame")}, {"headers": {"Authorization": "Bearer x"}}):
            assert client.get(path, **given).status_code == 401
    ann = {"auth": ("ann", "sésame")}
    assert client.post(PIN, data=token_of(client, **ann), **ann).status_code == 303
    assert pins(site) == [("ann@127.0.0.1 (dashboard)",)]
    with pytest.raises(ConfigurationError, match="not empty"):
        client_of(site, password="")


def test_livez_needs_no_password_no_host_name_and_no_database_and_tells_nothing(tmp_path):
    client = create_app(f"workhorse:///none?host={tmp_path}", password="sesame").test_client()
    by_address = {"environ_overrides": {"HTTP_HOST": "pod.example:5656"}}
    response = client.get("/livez", **by_address)
    assert (response.status_code, response.data, response.headers.get("Set-Cookie")) == (200, b"", None)
    assert client.get("/", **by_address).status_code == 400
    assert {client.get(path).status_code for path in ("/", "/livez/", "/livez/../metrics")} == {401}
    assert client.post("/livez").status_code == 401


def test_an_action_must_come_from_its_own_page(site, app):
    client = client_of(site)
    assert client.post(PIN, data={"csrf_token": ""}).status_code == 403
    token = token_of(client)
    for request in (
        {},
        {"data": token_of(client_of(site))},
        {"data": {"csrf_token": "é"}},
        {"data": token, "headers": {"Origin": "http://localhost:8000"}},
        {"data": token, "headers": {"Origin": "null"}},
        {"data": token, "headers": {"Sec-Fetch-Site": "same-site"}},
    ):
        assert client.post(PIN, **request).status_code == 403
    assert client.get(PIN).status_code == 405
    assert pins(site) == []
    assert client.post(PIN, data=token, headers={"Origin": "http://localhost"}).status_code == 303
    assert len(pins(site)) == 1


def test_read_only_offers_no_action_and_refuses_each(site, app):
    client, token = client_of(site, read_only=True), "0" * 32
    client.set_cookie("workhorse_csrf", token)
    pages = [each.get("/contracts?task=mail.send") for each in (client_of(site), client)]
    assert [(page.status_code, 'method="post"' in page.text) for page in pages] == [(200, True), (200, False)]
    actions = [rule.rule for rule in client.application.url_map.iter_rules() if "POST" in rule.methods]
    statuses = [
        client.post(f"{path}?task=mail.send&version=1", data={"csrf_token": token}) for path in actions
    ]
    assert {"/queues/pause", "/contracts/rollback"} < set(actions)
    assert {response.status_code for response in statuses} == {403}
    app.tasks["echo"].delay()
    for address in ("/", "/contracts", "/contracts/version?task=mail.send&version=1"):
        pages = [
            create_app(app, password=None, read_only=one).test_client().get(address) for one in (False, True)
        ]
        assert [(page.status_code, 'method="post"' in page.text) for page in pages] == [
            (200, True),
            (200, False),
        ]


def test_wrong_passwords_are_limited_for_each_address_but_not_for_a_browser_that_has_signed_in(
    site, app, monkeypatch
):
    ann = client_of(site, password="sesame")
    assert [ann.get("/workers", auth=("ann", "sesame")).status_code for _ in range(2)] == [200, 200]

    def status(password, address="127.0.0.1"):
        stranger = ann.application.test_client()
        return stranger.get(
            "/metrics", auth=("eve", password), environ_base={"REMOTE_ADDR": address}
        ).status_code

    assert {status("outdated") for _ in range(2 * GUESSES)} == {401}
    assert [status(f"guess{n}") for n in range(GUESSES)] == [401] * (GUESSES - 1) + [429]
    assert (status("sesame"), status("sesame", "127.0.0.2")) == (429, 200)
    assert ann.get("/workers", auth=("ann", "sesame")).status_code == 200
    assert [status(f"guess{n}", f"2001:db8::{n}") for n in range(GUESSES + 1)][-1] == 429
    assert status("sesame", "2001:db8:1::1") == 200

    later = time.monotonic() + guess_limit.WINDOW_SECONDS
    monkeypatch.setattr(guess_limit, "time", SimpleNamespace(monotonic=lambda: later))
    assert status("sesame") == 200


@pytest.mark.parametrize(
    ("password", "options", "reason"),
    [
        (None, ["--host", "0.0.0.0"], "needs a password"),
        (None, ["--host", ""], "needs a password"),
        (None, ["--allow-host", "jobs.example"], "needs a password"),
        (None, ["--trusted-proxy", "127.0.0.1"], "needs a password"),
        ("", [], "is set, but empty"),
        (" \n", [], "is set, but empty"),
    ],
)
def test_the_command_refuses_to_be_reachable_without_a_password(monkeypatch, password, options, reason):
    monkeypatch.delenv("WORKHORSE_DASHBOARD_PASSWORD", raising=False)
    if password is not None:
        monkeypatch.setenv("WORKHORSE_DASHBOARD_PASSWORD", password)
    # With another broker, it could not go on to listen even if this refusal were lost.
    with Celery(broker="memory://", set_as_current=False) as app:
        assert reason in Console(app)("dashboard", *options, code=2)


def test_the_command_starts_while_the_database_is_down_and_says_so_until_it_is_up(site, app, postgres):
    folder = site.folder / "later"
    url = site.url.replace(str(postgres.folder), str(folder))
    # Two URLs, so that only the server can tell whether they are one database.
    server = serve(site, broker_url=url, result_backend=f"{url}&application_name=results")
    assert "Warning: Cannot connect to PostgreSQL" in server.log

    def get(address):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request("GET", address)
            response = connection.getresponse()
            return response.status, "Cannot connect to PostgreSQL" in response.read().decode()

    assert [get(one) for one in ("/", "/metrics", "/static/dashboard.css")] == [
        (503, True),
        (503, True),
        (200, False),
    ]
    folder.symlink_to(postgres.folder)
    assert get("/") == (200, False)


def test_the_command_serves_on_loopback_until_it_is_stopped(site, app):
    site.environment["WORKHORSE_DASHBOARD_PASSWORD"] = "sesame"
    server = site.start(None, "workhorse", "dashboard", "--port=0")
    address = wait_until(lambda: re.search(r"http://127\.0\.0\.1:(\d+)/", server.log), 60)
    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="401") as refusal:
        browser.open(address[0])
    refusal.value.close()
    browser.addheaders = [("Authorization", "Basic " + base64.b64encode(b"ann:sesame").decode())]
    with browser.open(address[0]) as page:
        assert b"Overview" in page.read()
    assert "already in use" in url_only(site)("dashboard", "--port", address[1], code=1)
    assert server.stop() == 0
