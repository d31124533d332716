"""The metrics, the alert rules and the Grafana dashboard's queries, on a real Prometheus."""

import json
import math
import re
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml

from celery_workhorse import Operator
from celery_workhorse.beat import set_schedule
from celery_workhorse.dashboard import create_app
from tests.dashboard.serving import program, serve
from tests.support import accepts, free_port, wait_until
from tests.support.releases import pretend_regression
from tests.support.site import ROOT, Process
from tests.system.operators.releases import MODULE

pytestmark = pytest.mark.faults

RULES = ROOT / "monitoring" / "alerts.yml"
ODD_QUEUE = 'a"b\\c\n{{d}} سلام'


def promtool(*words, given=None):
    command = [program("promtool", "prometheus"), *map(str, words)]
    done = subprocess.run(command, input=given, capture_output=True, text=True, timeout=120)
    return done.returncode, done.stdout + done.stderr


def test_each_alert_fires_when_it_should_and_only_then():
    cases = Path(__file__).with_name("alerts_test.yml")
    code, output = promtool("test", "rules", cases)
    assert code == 0, output
    tests = yaml.safe_load(cases.read_text())["tests"]
    fired = {one["alertname"] for test in tests for one in test["alert_rule_test"] if "exp_alerts" in one}
    assert fired == set(re.findall(r"alert: (\w+)", RULES.read_text()))


@pytest.fixture(scope="module")
def app(shared_site):
    app = shared_site.app(MODULE)
    shared_site.worker(MODULE, "--pool=solo")
    app.send_task("unknown")
    set_schedule("never sent", app.tasks["echo"].s(), 60)
    shared_site.query("UPDATE workhorse.beat_entry SET last_tick = '2020-01-01', next_tick = '2020-01-02'")
    app.tasks["echo"].apply_async(queue=ODD_QUEUE)
    work(app)
    return app


def work(app):
    for result in (
        app.tasks[name].delay(*args) for name, *args in [("echo",), ("fragile", 1), ("stubborn",)]
    ):
        result.get(timeout=60, propagate=False)


@pytest.fixture(scope="module")
def ask(shared_site, app):
    """Asks a Prometheus that scrapes the dashboard with the manual's settings."""
    shared_site.query("INSERT INTO workhorse.housekeeping_failure VALUES ('job', 'worker', 'error')")
    pretend_regression(shared_site)
    Operator(shared_site.url).pause(tags={"tenant": "acme"})
    shared_site.query("INSERT INTO workhorse.ordered_call SELECT 0, id, id, 'key' FROM workhorse.dead_letter")
    shared_site.environment["WORKHORSE_DASHBOARD_PASSWORD"] = "sesame"
    dashboard, folder, port = serve(shared_site), shared_site.folder, free_port()
    manual = re.search(r"(?s)```yaml\n(.*?)```", (ROOT / "docs" / "monitoring.md").read_text())[1]
    settings = yaml.safe_load(manual)
    (job,) = settings["scrape_configs"]
    (folder / "password").write_text("sesame")
    job["basic_auth"]["password_file"] = str(folder / "password")
    job.update(scheme="http", static_configs=[{"targets": [f"127.0.0.1:{dashboard.port}"]}])
    settings.update(
        {"rule_files": [str(RULES)], "global": {"scrape_interval": "2s", "evaluation_interval": "1s"}}
    )
    (folder / "prometheus.yml").write_text(yaml.safe_dump(settings))
    command = [
        program("prometheus", "prometheus"),
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    prometheus = Process(command, {}, folder / "prometheus.log")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, **query):
        with opener.open(f"http://127.0.0.1:{port}/api/v1/{path}?{urllib.parse.urlencode(query)}") as answer:
            return json.load(answer)["data"]

    try:
        prometheus.wait_for_log("Server is ready", seconds=60)
        wait_until(lambda: accepts(port) and ask("query", query="workhorse_stuck_messages")["result"], 60)
        yield ask
    finally:
        prometheus.kill()


def test_promtool_faults_only_the_names_that_celery_exporter_chose(shared_site, app):
    metrics = create_app(shared_site.url, password=None).test_client().get("/metrics").text
    _, output = promtool("check", "metrics", given=metrics)
    assert sorted(line.split()[0] for line in output.splitlines()) == [
        "celery_active_consumer_count",
        "celery_active_worker_count",
    ]


def test_a_label_arrives_as_it_was_written(ask):
    found = ask("query", query="celery_queue_length > 0")["result"]
    assert ODD_QUEUE in [one["metric"]["queue_name"] for one in found]


def test_the_rules_load_and_use_only_metrics_that_exist(ask):
    names = set(re.findall(r"\b(?:workhorse|celery)_\w+", RULES.read_text()))
    assert names <= set(ask("label/__name__/values"))
    expected = {"WorkhorseQueueNotConsumed", "WorkhorseMessagesStuck", "WorkhorseNoBeat"}
    wait_until(lambda: expected <= {one["labels"]["alertname"] for one in ask("alerts")["alerts"]})
    assert {rule["health"] for rule in ask("rules")["groups"][0]["rules"]} == {"ok"}


def test_every_query_of_the_grafana_dashboard_gives_a_number(app, ask):
    dashboard = json.loads((ROOT / "monitoring" / "grafana-dashboard.json").read_text())
    values = {"job": "workhorse", "queue": ".*", "task": ".*", "__rate_interval": "5m"}

    def answers(query):
        found = ask("query", query=re.sub(r"\$(\w+)", lambda name: values[name[1]], query))["result"]
        return [one["metric"] for one in found if math.isfinite(float(one["value"][1]))]

    work(app)
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(queries) == len(dashboard["panels"]) > 0
    for query in queries:
        wait_until(lambda query=query: answers(query), what=query)
    for panel in dashboard["panels"]:
        (target,) = panel["targets"]
        assert (
            set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) <= answers(target["expr"])[0].keys()
        )
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        assert label in answers(series)[0]
