"""The chart is checked by Helm and by a real API server. No container runs."""

import json
import re
import subprocess

import pytest
import yaml

from tests.support.kubernetes import CHART, Pod, api_server, manual_values, program, render, tool
from tests.support.manual import page
from tests.support.pipeline import TOKENS, api
from tests.support.services import free_port, redis_server, wait_for


def test_helm_finds_no_fault(tmp_path):
    render(tmp_path, manual_values())
    assert "0 chart(s) failed" in tool("helm", tmp_path, "lint", "--strict", CHART, "--values", "values.yaml").stdout


@pytest.mark.parametrize("missing", ["existingSecret", "image"])
def test_a_missing_value_is_named(tmp_path, missing):
    (tmp_path / "values.yaml").write_text(yaml.safe_dump({k: v for k, v in manual_values().items() if k != missing}))
    assert f"set {missing}" in tool("helm", tmp_path, "template", CHART, "--values", "values.yaml", status=1).stderr


def test_a_container_of_the_chart_runs_with_a_read_only_root(tmp_path, kafka_url, clickhouse_url, postgres_url):
    urls = {"KAFKA": kafka_url, "CLICKHOUSE": clickhouse_url, "STATE": postgres_url}
    secret = TOKENS | {f"THROTTLEWATCH_{name}": url for name, url in urls.items()}
    secret["THROTTLEWATCH_RECEIVERS__SOC__WEBHOOK"] = f"http://127.0.0.1:{free_port()}"
    with Pod(render(tmp_path, manual_values()), "ingest", tmp_path / "pod", secret) as pod:
        wait_for(lambda: pod.passes("livenessProbe") and pod.passes("readinessProbe"), "a ready pod", 180)
        assert pod.stop(60) == 0
    assert [word for word in ("Traceback", "Read-only") if word in pod.output()] == []


@pytest.mark.long
def test_a_gate_of_the_chart_limits_with_a_read_only_root_and_has_no_secret_of_the_server(tmp_path):
    objects = render(tmp_path, manual_values() | {"gates": {"shop": "policies: {one: {limit: 1/hour}}"}})
    with redis_server(tmp_path) as redis:
        secret = TOKENS | {"THROTTLEWATCH_GATE_TOKEN": (token := "t" * 16), "THROTTLEWATCH_LIMITS__STORE": redis.url}
        with (
            Pod(objects, "gate-shop", tmp_path / "pod", secret) as pod,
            api(f"http://127.0.0.1:{pod.port}", token) as gate,
        ):
            assert (pod.passes("readinessProbe"), "envFrom" in pod.container) == (True, False)
            assert [gate.post("/v1/check", json={}).json()["allowed"] for _ in range(2)] == [True, False]
            assert pod.stop(60) == 0
    assert [word for word in ("Traceback", "Read-only") if word in pod.output()] == []


@pytest.mark.long
def test_the_manual_s_steps_install_restricted_pods_on_a_real_api_server(tmp_path):
    more = {
        "gates": {"shop": "policies: {}"},
        "extraVolumes": [{"name": "geoip", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "geoip", "mountPath": "/geo"}],
    }
    objects = render(tmp_path, manual_values() | more)
    (tmp_path / "deploy").symlink_to(CHART.parents[1])
    secret, install, _ = re.findall(r"\$ ((?:.*\\\n)*.*)", page("kubernetes.md"))
    environment = {
        "PATH": f"{program('helm').rpartition('/')[0]}:/usr/bin:/bin",
        "HOME": tmp_path,
        "KUBECONFIG": "kubeconfig",
    }
    with api_server(tmp_path):
        tool("kubectl", tmp_path, "label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted")
        subprocess.run(f"{secret} && {install}", shell=True, check=True, cwd=tmp_path, env=environment)
        (tmp_path / "objects.json").write_text(
            json.dumps({"apiVersion": "v1", "kind": "List", "items": [*objects.values()]})
        )
        strict = (
            "--server-side --force-conflicts --dry-run=server --validate=strict --warnings-as-errors -f objects.json"
        )
        tool("kubectl", tmp_path, "apply", *strict.split())
        stored = json.loads(tool("kubectl", tmp_path, "get", "deployments", "-o", "json").stdout)["items"]
        keys = json.loads(tool("kubectl", tmp_path, "get", "secret", "throttlewatch", "-o", "json").stdout)["data"]
    assert [each["spec"]["replicas"] for each in stored] == [2, 2, 2, 2]
    for each in stored:
        [container] = each["spec"]["template"]["spec"]["containers"]
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert {
            env["valueFrom"]["secretKeyRef"]["key"] for env in container["env"] if "valueFrom" in env
        } <= keys.keys()
