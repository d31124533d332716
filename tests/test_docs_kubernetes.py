"""The manifests of docs/kubernetes.md: their schemas, their commands and the scaler's query."""

import re
import urllib.error
import urllib.request

import kubernetes_validate
import psycopg
import pytest
import yaml

from tests.support import accepts, free_port, libpq_url, wait_until
from tests.support.site import ROOT
from tests.system.flow.tasks import MODULE

PAGE = (ROOT / "docs/kubernetes.md").read_text()
MANIFESTS = {
    (one["kind"], one["metadata"]["name"]): one
    for block in re.findall(r"(?s)```yaml\n(.*?)```", PAGE)
    for one in yaml.safe_load_all(block)
}


def pod_of(kind, name):
    return MANIFESTS[kind, name]["spec"]["template"]["spec"]


def validate(manifest):
    kubernetes_validate.validate(manifest, kubernetes_validate.utils.latest_version(), strict=True)


def test_the_manifests_fit_the_schemas_of_kubernetes():
    own = [one for one in MANIFESTS.values() if not one["apiVersion"].startswith("keda.sh/")]
    assert {one["kind"] for one in own} == {"Deployment", "Service", "Job"}
    for manifest in own:
        validate(manifest)
    job = MANIFESTS["Job", "shop-gate"]
    with pytest.raises(kubernetes_validate.ValidationError, match="backofLimit"):
        validate({**job, "spec": {**job["spec"], "backofLimit": 0}})


def status_of(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as response:
            return response.status
    except urllib.error.HTTPError as error:
        with error:
            return error.code


@pytest.mark.parametrize("name", ["shop-worker", "shop-beat", "shop-dashboard"])
def test_each_deployments_command_answers_its_probes_and_ends_at_sigterm(site, name):
    ((container,), port) = pod_of("Deployment", name)["containers"], free_port()
    (declared,) = container["ports"]
    site.environment.update({variable["name"]: "sesame" for variable in container.get("env", ())})
    arguments = [
        word.replace("0.0.0.0", "127.0.0.1").replace(str(declared["containerPort"]), str(port))
        for word in container["command"][3:]
    ]
    process = site.start(None, *arguments)
    wait_until(lambda: accepts(port), 60)
    probes = [value["httpGet"] for key, value in container.items() if key.endswith("Probe")]
    assert {probe["port"] for probe in probes} == {declared["name"]}
    wait_until(lambda: {status_of(f"http://127.0.0.1:{port}{probe['path']}") for probe in probes} == {200})
    assert process.stop() == 0


def test_the_gate_passes_on_a_new_database_and_fails_on_a_call_that_the_code_lacks(site):
    pod = pod_of("Job", "shop-gate")
    migrate, check = (container["command"][3:] for container in pod["initContainers"] + pod["containers"])
    assert [site.celery(MODULE, *command).returncode for command in (migrate, check)] == [0, 0]
    site.app().send_task("removed")
    assert site.celery(MODULE, *check).returncode == 1


def test_the_scalers_query_gives_one_integer_to_a_role_with_only_the_pages_grants(site):
    spec = MANIFESTS["ScaledObject", "shop-worker"]["spec"]
    (trigger,) = spec["triggers"]
    assert ("TriggerAuthentication", trigger["authenticationRef"]["name"]) in MANIFESTS
    (worker,) = pod_of("Deployment", spec["scaleTargetRef"]["name"])["containers"]
    assert f"--concurrency={trigger['metadata']['targetQueryValue']}" in worker["command"]

    app = site.app(MODULE)
    app.send_task("plain", queue="other")
    site.query(re.search(r"(?s)```sql\n(.*?)```", PAGE)[1])
    with psycopg.connect(libpq_url(site.url), user="keda", autocommit=True) as keda:

        def ask():
            ((value,),) = keda.execute(trigger["metadata"]["query"]).fetchall()
            assert type(value) is int
            return value

        assert ask() == 0
        results = [app.tasks["plain"].delay(), app.tasks["one"].delay("a"), app.tasks["one"].delay("b")]
        app.tasks["plain"].apply_async(countdown=3600)
        assert ask() == len(results)
        site.worker(MODULE, "--pool=solo")
        wait_until(lambda: ask() == 0)
        assert all(result.successful() for result in results)
