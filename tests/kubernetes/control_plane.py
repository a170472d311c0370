"""A real API server and its controllers, on loopback."""

import base64
import json
import os
import secrets
import ssl
import subprocess
import urllib.error
import urllib.request
from contextlib import ExitStack
from pathlib import Path

from local_cluster.etcd import Etcd
from local_cluster.process import Process, program, reserve_address, wait_until

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/recore"
REQUIRED = {
    "image": {"repository": "registry.test/recore"},
    "cluster": {"url": "etcd://etcd.test:2379/store"},
}


def opener(context):
    return urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )


def make_certificate(folder, name, signer=None, hosts="IP:127.0.0.1"):
    """Returns what a Secret holds of it."""
    words = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    words += f" -subj /CN={name} -keyout {name}.key -out {name}.crt"
    if signer:
        words += f" -CA {signer}.crt -CAkey {signer}.key -addext basicConstraints=CA:FALSE"
        words += f" -addext subjectAltName={hosts}"
    subprocess.run(words.split(), cwd=folder, check=True, capture_output=True)
    files = {"tls.crt": f"{name}.crt", "tls.key": f"{name}.key", "ca.crt": f"{signer or name}.crt"}
    return {key: (folder / file).read_text() for key, file in files.items()}


class ControlPlane(ExitStack):
    def start(self, folder):
        self.folder, self.token = folder, secrets.token_hex()
        etcd, address = self.enter_context(Etcd(folder / "etcd")), reserve_address(self)
        self.url = f"https://{address}"
        make_certificate(folder, "ca")
        make_certificate(folder, "api", signer="ca")
        (folder / "tokens.csv").write_text(f"{self.token},admin,1,system:masters\n")
        cluster = {"server": self.url, "certificate-authority": str(folder / "ca.crt")}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").touch(0o600)
        (folder / "kubeconfig").write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
        context = ssl.create_default_context(cafile=folder / "ca.crt")
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        self.opener = opener(context)

        server = self.launch(
            "kube-apiserver",
            f"--etcd-servers=http://{etcd.address}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={address.split(':')[1]}",
            f"--tls-cert-file={folder}/api.crt",
            f"--tls-private-key-file={folder}/api.key",
            f"--service-account-key-file={folder}/api.crt",
            f"--service-account-signing-key-file={folder}/api.key",
            "--service-account-issuer=https://localhost",
            f"--token-auth-file={folder}/tokens.csv",
            "--authorization-mode=RBAC",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--feature-gates=PodTopologyLabelsAdmission=true",
        )
        wait_until(lambda: self.run("kubectl", "get", "--raw=/readyz").returncode == 0, server.log.read_text)
        self.launch(
            "kube-controller-manager",
            f"--kubeconfig={folder}/kubeconfig",
            "--secure-port=0",
            "--leader-elect=false",
            "--controllers=statefulset,serviceaccount,disruption",
        )

    def launch(self, name, *flags):
        process = Process("", self.folder / name, [program(name), *flags])
        self.callback(process.kill)
        return process

    def run(self, name, *arguments, stdin=""):
        """With nothing of the user's environment, which may name a real cluster."""
        environment = {"PATH": os.defpath, "HOME": self.folder, "KUBECONFIG": self.folder / "kubeconfig"}
        command = [program(name), *arguments]
        return subprocess.run(command, env=environment, input=stdin, capture_output=True, text=True)

    def call(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            with self.opener.open(request, timeout=30) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise RuntimeError(json.load(error)["message"]) from None


class Namespace:
    """It enforces the `restricted` level of pod security, and warns of workloads that would break it."""

    def __init__(self, control_plane):
        self.control_plane, self.name = control_plane, f"test-{secrets.token_hex(4)}"
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        control_plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.name, "labels": labels}})
        wait_until(lambda: self.call("GET", "serviceaccounts")["items"])

    def call(self, method, path, body=None, api="api/v1"):
        return self.control_plane.call(method, f"/{api}/namespaces/{self.name}/{path}", body)

    def kubectl(self, *arguments, stdin=""):
        return self.control_plane.run("kubectl", "-n", self.name, *arguments, stdin=stdin)

    def helm(self, *arguments, stdin=""):
        return self.control_plane.run("helm", "-n", self.name, *arguments, stdin=stdin)

    def render(self, release="recore", **values):
        return self.helm("template", release, CHART, "--values=-", stdin=json.dumps(REQUIRED | values))

    def install(self, **values):
        """Or upgrades. Returns the notes."""
        words = ["upgrade", "--install", "recore", CHART, "--values=-"]
        result = self.helm(*words, stdin=json.dumps(REQUIRED | values))
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def pods(self):
        return {pod["metadata"]["name"]: pod for pod in self.call("GET", "pods")["items"]}

    def stateful_set(self):
        return self.call("GET", "statefulsets/recore", api="apis/apps/v1")

    def secret(self, name):
        data = self.call("GET", f"secrets/{name}")["data"]
        return {key: base64.b64decode(it).decode() for key, it in data.items()}

    def create_secret(self, name, data):
        self.call("POST", "secrets", {"metadata": {"name": name}, "stringData": data})
