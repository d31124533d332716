"""The dashboard behind nginx with TLS, and inside a Django project."""

import base64
import contextlib
import html
import http.client
import json
import os
import re
import ssl
import sys
from urllib.parse import urlencode

import pytest
import trustme

from celery_workhorse.dashboard.guess_limit import GUESSES
from tests.contrib.test_django import PROJECT, database_settings
from tests.dashboard.serving import form_of, program, serve
from tests.support import accepts, free_port, wait_until
from tests.support.site import ROOT, Process


class Visitor:
    """Keeps cookies, and sends what a browser sends."""

    def __init__(self, connect, origin, password="sesame"):
        self.connect, self.origin, self.password = connect, origin, password
        self.cookies = {}

    def send(self, address, fields=None, **headers):
        headers = {
            "Host": self.origin.partition("://")[2],
            "Authorization": "Basic " + base64.b64encode(f"ann:{self.password}".encode()).decode(),
            "Cookie": "; ".join(cookie.partition(";")[0] for cookie in self.cookies.values()),
            **(
                {"Origin": self.origin, "Content-Type": "application/x-www-form-urlencoded"} if fields else {}
            ),
            **headers,
        }
        with contextlib.closing(self.connect()) as connection:
            connection.request("POST" if fields else "GET", address, fields and urlencode(fields), headers)
            response = connection.getresponse()
            response.text = response.read().decode()
        self.cookies.update(
            {one.partition("=")[0]: one for one in response.headers.get_all("Set-Cookie", [])}
        )
        return response

    def press(self, page, label):
        response = self.send(*form_of(page, label))
        assert response.status == 303, response.text
        return self.send(response.headers["Location"])

    def crawl(self, start):
        """Every page that links lead to. Each must work, and be under ``start``."""
        pages, waiting = {}, {start}
        while waiting:
            address = waiting.pop()
            response = self.send(address)
            assert (address.startswith(start), response.status) == (True, 200), address
            pages[address] = response.text
            links = (
                re.findall(r'(?:href|src)="([^"#][^"]*)"', response.text) if "<html" in response.text else ()
            )
            waiting |= set(map(html.unescape, links)) - pages.keys()
        return pages


@contextlib.contextmanager
def nginx(folder, upstream):
    """With the manual's settings. Yields its port, and the authority that signed its certificate."""
    authority, port = trustme.CA(), free_port()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "tls.pem")
    location = re.search(r"(?s)```nginx\n(.*?)```", (ROOT / "docs" / "monitoring.md").read_text())[1]
    temporary = "".join(
        f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid nginx.pid; events {{}} http {{ access_log off; {temporary} "
        f"server {{ listen 127.0.0.1:{port} ssl; ssl_certificate tls.pem; ssl_certificate_key tls.pem; "
        f"{location.replace('5656', str(upstream))} }} }}"
    )
    command = [program("nginx", "nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    process = Process(command, {}, folder / "nginx.log")
    try:
        wait_until(lambda: accepts(port) or not process.alive)
        assert process.alive, process.log
        yield port, authority
    finally:
        process.kill()


@pytest.mark.faults
def test_behind_a_tls_proxy_actions_work_and_each_client_is_told_apart(site, app, tmp_path):
    app.tasks["echo"].delay()
    site.environment["WORKHORSE_DASHBOARD_PASSWORD"] = "sesame"
    dashboard = serve(site, None, "--allow-host=jobs.example.com", "--trusted-proxy=127.0.0.1")
    (tmp_path / "nginx").mkdir()
    with nginx(tmp_path / "nginx", dashboard.port) as (port, authority):
        context = ssl.create_default_context()
        authority.configure_trust(context)

        def visitor(address, **given):
            return Visitor(
                lambda: http.client.HTTPSConnection(
                    "127.0.0.1", port, context=context, source_address=(address, 0)
                ),
                f"https://jobs.example.com:{port}",
                **given,
            )

        ann = visitor("127.0.0.2")
        pages = ann.crawl("/")
        assert {"/stats", "/contracts/version?task=mail.send&version=1"} <= pages.keys()
        assert "; Secure" in ann.cookies["workhorse_csrf"]
        assert "Paused celery." in ann.press(pages["/"], "Pause").text
        assert site.query("SELECT actor FROM workhorse.audit WHERE action = 'pause'") == [
            ("ann@127.0.0.2 (dashboard)",)
        ]
        assert ann.send(*form_of(pages["/"], "Pause"), Origin="https://other.example.com").status == 403

        # The header that a client sends itself gives it no new guesses.
        statuses = [
            visitor("127.0.0.3", password=f"guess{n}").send("/", **{"X-Forwarded-For": f"192.0.2.{n}"}).status
            for n in range(GUESSES + 1)
        ]
        assert statuses == [401] * GUESSES + [429]
        assert visitor("127.0.0.4").send("/metrics").status == 200


@pytest.mark.faults
def test_under_a_path_of_a_django_project_every_link_and_action_stays_there(site):
    environment = {
        **os.environ,
        "DJANGO_SETTINGS_MODULE": f"{PROJECT}.settings",
        "TEST_DATABASES": json.dumps({"default": database_settings(site.url)}),
        "TEST_APPS": json.dumps(["celery_workhorse.contrib.django"]),
    }
    site.app(broker_transport_options={"schema": "jobs"}, result_backend=None).send_task("queued")
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "waitress",
        f"--listen=127.0.0.1:{port}",
        "tests.dashboard.django_wsgi:application",
    ]
    site.processes.append(Process(command, environment, site.folder / "django.log"))
    site.processes[-1].wait_for_log("Serving on", seconds=90)

    ann = Visitor(lambda: http.client.HTTPConnection("127.0.0.1", port), f"http://localhost:{port}")
    assert "Django" in ann.send("/", Host="testserver").text
    assert ann.send("/ops/jobs").headers["Location"].endswith("/ops/jobs/")
    question = ann.send(*form_of(ann.send("/ops/jobs/contracts").text, "Sync…")).text
    assert "Synced" in ann.press(question, re.search(r"Sync \d+ contracts?", question)[0]).text
    pages = ann.crawl("/ops/jobs/")
    assert any(address.startswith("/ops/jobs/contracts/version?") for address in pages)
    assert "Paused celery." in ann.press(pages["/ops/jobs/"], "Pause").text
    assert site.query("SELECT name FROM jobs.queue WHERE paused") == [("celery",)]
    assert {re.search("Path=([^;]*)", cookie)[1] for cookie in ann.cookies.values()} == {"/ops/jobs"}
    assert "workhorse_queue_paused" in ann.send("/ops/jobs/metrics").text
