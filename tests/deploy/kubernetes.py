"""A real Kubernetes control plane on loopback. It has no node, so pods are admitted and never run."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

import trustme

from tests.deploy.tools import attempt, tool
from tests.support.waiting import free_port, wait_until

CUSTOM_KINDS = {
    "KafkaTopic": "kafka.strimzi.io/v1",
    "ScaledObject": "keda.sh/v1alpha1",
    "ServiceMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
}
CONTROLLERS = "statefulset,garbagecollector,serviceaccount"


class Kubernetes:
    def __init__(self, folder):
        self.folder = folder
        # Helm's own variables could name the developer's cluster, and would win over the kubeconfig.
        self.env = {name: "" for name in os.environ if name.startswith("HELM_")}
        self.env |= {"KUBECONFIG": str(folder / "kubeconfig"), "KUBECACHEDIR": str(folder / "discovery")}

    def attempt(self, program, *arguments, **options):
        return attempt(tool(program), *arguments, env=self.env, **options)

    def kubectl(self, *arguments, **options):
        done = self.attempt("kubectl", *arguments, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def create(self, *manifests):
        self.kubectl("create", "--filename=-", input="\n".join(map(json.dumps, manifests)))


def definition(kind, api_version):
    """A custom resource's definition that takes any fields."""
    (group, version), plural = api_version.split("/"), f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": versions,
        },
    }


def write_credentials(folder, port):
    authority, token = trustme.CA(), secrets.token_hex()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    (folder / "tokens.csv").write_text(f"{token},tests,tests,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.pem"}
    config = {
        "clusters": [{"name": "tests", "cluster": cluster}],
        "users": [{"name": "tests", "user": {"token": token}}],
        "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
        "current-context": "tests",
    }
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(json.dumps(config))


@contextmanager
def control_plane(folder):
    port, etcd, peer = free_port(), f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
    write_credentials(folder, port)
    cluster, processes = Kubernetes(folder), {}

    def start(program, flags):
        with (folder / f"{program}.log").open("wb") as log:
            command = [tool(program), *(f"--{name}={value}" for name, value in flags.items())]
            processes[program] = stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log))
        stack.callback(processes[program].kill)

    def is_ready():
        for program, process in processes.items():
            assert process.poll() is None, (folder / f"{program}.log").read_text()[-2000:]
        return cluster.attempt("kubectl", "get", "--raw=/readyz").returncode == 0

    with ExitStack() as stack:
        urls = {"listen-client-urls": etcd, "advertise-client-urls": etcd, "listen-peer-urls": peer}
        urls |= {"initial-advertise-peer-urls": peer, "initial-cluster": f"default={peer}"}
        start("etcd", urls | {"unsafe-no-fsync": "true"})
        start(
            "kube-apiserver",
            {
                "etcd-servers": etcd,
                "bind-address": "127.0.0.1",
                "advertise-address": "127.0.0.1",
                "secure-port": port,
                "endpoint-reconciler-type": "none",  # It refuses a loopback address.
                "tls-cert-file": "server.pem",
                "tls-private-key-file": "server.pem",
                "token-auth-file": "tokens.csv",
                "authorization-mode": "RBAC",
                "service-account-issuer": "https://127.0.0.1",
                "service-account-key-file": "server.pem",
                "service-account-signing-key-file": "server.pem",
                "service-cluster-ip-range": "10.0.0.0/16",
            },
        )
        wait_until(is_ready, f"the API server; see {folder}", 180)
        cluster.create(*(definition(*each) for each in CUSTOM_KINDS.items()))
        cluster.kubectl("wait", "--for=condition=Established", "customresourcedefinitions", "--all")
        flags = {"kubeconfig": "kubeconfig", "controllers": CONTROLLERS, "leader-elect": "false", "secure-port": 0}
        start("kube-controller-manager", flags | {"flex-volume-plugin-dir": folder / "plugins"})
        yield cluster
