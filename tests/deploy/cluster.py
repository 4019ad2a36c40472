"""A real Kubernetes API server on loopback, with no nodes and no controllers, and helm for it."""

import contextlib
import json
import os
import secrets
import ssl
import subprocess

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from benchmarks.rig import ROOT, free_port, wait_for
from tests.programs import needed

CHART = ROOT / "deploy/helm/tokenspool"
GROUPS = {
    "apis/apps/v1": ("deployments", "statefulsets"),
    "apis/batch/v1": ("jobs",),
    "apis/networking.k8s.io/v1": ("ingresses", "networkpolicies"),
    "apis/keda.sh/v1alpha1": ("scaledobjects", "triggerauthentications"),
}


def helm(folder, *arguments, values, **variables):
    (file := folder / "values.json").write_text(json.dumps(values))
    return subprocess.run(
        [needed("helm"), *map(str, arguments), "--values", file],
        env={"PATH": os.environ["PATH"], "HOME": str(folder), **variables},
        capture_output=True,
        text=True,
    )


class Cluster:
    def __init__(self, rig):
        self.folder = folder = rig.folder
        store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        rig.run(
            needed("etcd"),
            *(f"--data-dir={folder}/etcd", f"--initial-cluster=default={peer}"),
            *(f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
        )
        port, token = free_port(), secrets.token_hex(16)
        (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
        signer = ec.generate_private_key(ec.SECP256R1())
        pem = signer.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption())
        (folder / "signer").write_bytes(pem)
        own = folder / "tls/apiserver"
        server = rig.run(
            needed("kube-apiserver"),
            *(f"--etcd-servers={store}", f"--cert-dir={own.parent}", f"--secure-port={port}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24"),
            *(f"--token-auth-file={folder}/tokens", "--disable-admission-plugins=ServiceAccount"),
            *(f"--service-account-{kind}key-file={folder}/signer" for kind in ("", "signing-")),
            "--service-account-issuer=tests",
        )
        server.says("Serving securely")
        url, trust = f"https://127.0.0.1:{port}", ssl.create_default_context(cafile=f"{own}.crt")
        headers = {"Authorization": f"Bearer {token}"}
        self.http = httpx.Client(
            base_url=url, headers=headers, verify=trust, trust_env=False, timeout=60
        )
        self.for_helm = {
            "HELM_KUBEAPISERVER": url,
            "HELM_KUBETOKEN": token,
            "HELM_KUBECAFILE": f"{own}.crt",
        }
        self._until_found("/readyz")
        for kind in ("ScaledObject", "TriggerAuthentication"):
            self._define(kind)

    def _define(self, kind):
        """Make room for a kind of KEDA's. Its fields are checked by those who read them."""
        plural = f"{kind.lower()}s"
        schema = {
            "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        }
        spec = {
            "group": "keda.sh",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1alpha1", "served": True, "storage": True, "schema": schema}],
        }
        self.http.post(
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
            json={"metadata": {"name": f"{plural}.keda.sh"}, "spec": spec},
        ).raise_for_status()
        self._until_found(f"/apis/keda.sh/v1alpha1/{plural}")

    def _until_found(self, path):
        def is_found():
            with contextlib.suppress(httpx.TransportError):
                return self.http.get(path).is_success

        wait_for(is_found, 120, path)


class Namespace:
    """It admits only the pods that meet the strictest of Kubernetes's security standards."""

    def __init__(self, cluster, name):
        self._cluster, self.name = cluster, name
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        described = {"metadata": {"name": name, "labels": labels}}
        cluster.http.post("/api/v1/namespaces", json=described).raise_for_status()

    def install(self, values, chart=CHART):
        """Install the release `llm`, or upgrade it. Return its notes."""
        command = ("upgrade", "--install", "llm", chart, "--namespace", self.name)
        done = helm(self._cluster.folder, *command, values=values, **self._cluster.for_helm)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    def ask(self, method, kind, path="", **options):
        group = next((each for each in GROUPS if kind in GROUPS[each]), "api/v1")
        url = f"/{group}/namespaces/{self.name}/{kind}/{path}".rstrip("/")
        response = self._cluster.http.request(method, url, **options)
        assert response.is_success, response.text
        return response.json()

    def all(self, *kinds):
        found = (each for kind in kinds for each in self.ask("GET", kind)["items"])
        return {each["metadata"]["name"]: each for each in found}

    def workloads(self):
        return self.all("deployments", "statefulsets", "jobs")
