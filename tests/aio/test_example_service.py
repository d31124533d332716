"""The example project's FastAPI service, over HTTP."""

import json
import os
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from tests.support import accepts, free_port, libpq_url, wait_until
from tests.support.site import ROOT, Process

PROJECT = ROOT / "example_project"


def start(site, *command):
    environment = {
        **os.environ,
        **site.environment,
        "DATABASE_URL": libpq_url(site.url),
        "MAIL_TOKEN": "secret-token",
    }
    log = site.folder / f"{command[0]}.log"
    site.processes.append(Process([sys.executable, "-m", *command], environment, log, PROJECT / "release_2"))
    return site.processes[-1]


def test_an_order_commits_with_its_task_and_its_result_is_awaited(site):
    def call(path, **body):
        data = json.dumps(body).encode() if body else None
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers)
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=90)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.load(response)

    def order(email="ada@example.com", units=1, language="en"):
        return call("/orders", email=email, units=units, language=language)

    def stored():
        orders = site.query("SELECT id FROM orders ORDER BY id")
        return [number for (number,) in orders], site.count("message WHERE task IS NOT NULL")

    site.query((PROJECT / "schema.sql").read_text())
    port = free_port()
    service = start(site, "uvicorn", "shop.web:api", "--host=127.0.0.1", f"--port={port}")
    wait_until(lambda: accepts(port), 60, what="the service")

    for field, value in {"email": "no address", "language": "Klingon"}.items():
        status, refusal = order(**{field: value})
        assert status == 422
        assert "receipts.send is not valid" in refusal["detail"]
        assert field in refusal["schema_path"]
        assert value not in str(refusal)
        assert "secret-" not in str(refusal)
    assert order(units=11)[0] == 409
    assert stored() == ([], 0)

    # The stock is ten, so three of these commit, and the others roll back after their enqueue.
    with ThreadPoolExecutor(20) as clients:
        answers = list(clients.map(lambda _: order(units=3), range(20)))
        assert sorted(status for status, _ in answers) == [201] * 3 + [409] * 17
        placed = [body for status, body in answers if status == 201]
        assert stored() == (sorted(body["order_id"] for body in placed), 3)

        paths = [f"/receipts/{body['receipt_id']}" for body in placed]
        assert call(f"{paths[0]}?wait=0")[0] == 202
        waiting = [clients.submit(call, f"{path}?wait=60") for path in paths]
        wait_until(lambda: site.count("result WHERE waiters <> '{}'") == 3)
        start(site, "celery", "-A", "shop", "worker", "-Ishop.restocking", "-Pthreads", "--without-mingle")
    receipts = sorted((future.result() for future in waiting), key=str)
    assert receipts == [(200, {"message_id": f"mail-{number}"}) for number in (2, 3, 4)]
    assert call("/restock?units=5", as_post=True) == (200, {"in_stock": 6})
    service.stop()
    assert "Traceback" not in service.wait_for_log("Finished server process")
