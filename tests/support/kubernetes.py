"""Helm, a real Kubernetes API server with no nodes, and the chart's containers as plain processes."""

import json
import os
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import httpx
import yaml

from tests.support.manual import page
from tests.support.services import ROOT, THROTTLEWATCH, Process, free_port, require, unavailable, wait_for

CHART = ROOT / "deploy/helm/throttlewatch"
_PACKAGES = "kubernetes-helm kubernetes-server kubernetes-client etcd"


def program(name):
    found = shutil.which(name, path=f"{ROOT}/.cache/kubernetes/bin{os.pathsep}{os.environ['PATH']}")
    return found or unavailable(f"needs {name}: micromamba create -p .cache/kubernetes -c conda-forge {_PACKAGES}")


def manual_values():
    [values] = re.findall(r"```yml\n(.*?)```", page("kubernetes.md"), re.DOTALL)
    return yaml.safe_load(values)


def tool(name, directory, *arguments, status=0):
    """Runs helm or kubectl. It knows no cluster but that of `directory`, if there is one."""
    environment = {"HOME": str(directory), "KUBECONFIG": str(directory / "kubeconfig")}
    command = [program(name), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=directory)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def render(directory, values):
    """The chart's objects, by kind and name."""
    (directory / "values.yaml").write_text(yaml.safe_dump(values))
    text = tool("helm", directory, "template", "throttlewatch", CHART, "--values", "values.yaml").stdout
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}


@contextmanager
def api_server(directory):
    """Leaves its `kubeconfig` in `directory`."""
    port, etcd_port, peers = free_port(), free_port(), f"http://127.0.0.1:{free_port()}"
    url, etcd_url, key = f"https://127.0.0.1:{port}", f"http://127.0.0.1:{etcd_port}", directory / "accounts.key"
    subprocess.run([require("openssl"), "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    (directory / "tokens.csv").write_text("test-token,test,1,system:masters\n")
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": url, "insecure-skip-tls-verify": True}}],
        "users": [{"name": "test", "user": {"token": "test-token"}}],
    }
    (directory / "kubeconfig").write_text(json.dumps(config))
    etcd = f"""--data-dir etcd --listen-client-urls {etcd_url} --advertise-client-urls {etcd_url}
        --listen-peer-urls {peers} --initial-advertise-peer-urls {peers} --initial-cluster default={peers}"""
    api = f"""--etcd-servers {etcd_url} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port {port}
        --endpoint-reconciler-type none --cert-dir certificates --token-auth-file tokens.csv
        --service-cluster-ip-range 192.0.2.0/24 --service-account-issuer {url}
        --service-account-key-file {key} --service-account-signing-key-file {key}"""
    with ExitStack() as stack:
        for name, options, its_port in (("etcd", etcd, etcd_port), ("kube-apiserver", api, port)):
            command = [program(name), *options.split()]
            stack.enter_context(Process(command, directory / f"{name}.log", port=its_port, cwd=directory))
        headers = {"Authorization": "Bearer test-token"}
        with httpx.Client(base_url=url, headers=headers, verify=False, timeout=60, trust_env=False) as client:
            wait_for(lambda: client.get("/readyz").is_success, "the API server", 120)
        yield


class Pod(Process):
    """One part's container. Its volumes are directories, and every other path is read-only."""

    def __init__(self, objects, part, directory, secret):
        pod = objects["Deployment", f"throttlewatch-{part}"]["spec"]["template"]["spec"]
        [self.container] = pod["containers"]
        volumes = {mount["mountPath"]: directory / mount["name"] for mount in self.container["volumeMounts"]}
        for path in volumes.values():
            path.mkdir(parents=True)
        for name, text in objects["ConfigMap", pod["volumes"][0]["configMap"]["name"]]["data"].items():
            (directory / "settings" / name).write_text(text)
        port, unused = free_port(), free_port()

        def here(text):
            text = next((f"{new}{text[len(old) :]}" for old, new in volumes.items() if text.startswith(old)), text)
            text = re.sub(r"throttlewatch-\w+:8429", f"127.0.0.1:{unused}", text)
            return {"0.0.0.0": "127.0.0.1", "8429": str(port), "8431": str(port)}.get(text, text)

        environment = secret | {
            each["name"]: here(each["value"]) if "value" in each else secret[each["valueFrom"]["secretKeyRef"]["key"]]
            for each in self.container["env"]
        }
        if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
            unavailable("needs the right to make a mount namespace, as under `unshare -Urm`")
        own = shlex.quote(str(directory))
        read_only = f'mount --bind {own} {own} && mount -o remount,bind,ro / && exec "$@"'
        command = [
            "unshare",
            "--mount",
            "sh",
            "-c",
            read_only,
            "sh",
            *THROTTLEWATCH,
            *map(here, self.container["args"]),
        ]
        super().__init__(command, directory / "log", port=port, env=environment, cwd=ROOT)

    def passes(self, probe):
        path = self.container[probe]["httpGet"]["path"]
        return httpx.get(f"http://127.0.0.1:{self.port}{path}", timeout=60, trust_env=False, verify=False).is_success
