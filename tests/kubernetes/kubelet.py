"""Stands in for the scheduler, the kubelets and the cluster's DNS.

It runs the API server's pods as they are written, from the image's unpacked root, which is read-only.
They share this machine's network, each with a loopback address of its own.
"""

import itertools
import json
import os
import random
import re
import signal
import socket
import ssl
import subprocess
import urllib.error
import urllib.request
from contextlib import ExitStack, suppress

from control_plane import opener
from local_cluster.process import wait_until

#: Each node's zone. The pod with each number goes to the node at that position.
NODES = {"node-0": "east", "node-1": "west", "node-2": "east", "node-3": "west"}
ZONE_LABEL = "topology.kubernetes.io/zone"

#: Anyone but root keeps their own id outside the container.
IS_ROOT = os.geteuid() == 0


class Pod:
    def __init__(self, kubelet, pod, address):
        self.kubelet, self.pod, self.address = kubelet, pod, address
        self.name, self.spec = pod["metadata"]["name"], pod["spec"]
        [self.container] = self.spec["containers"]
        self.user = self.spec["securityContext"]["runAsUser"]
        self.folder = kubelet.folder / pod["metadata"]["uid"]
        self.volumes = {volume["name"]: self.make_volume(volume) for volume in self.spec["volumes"]}
        for container in self.spec["initContainers"]:
            result = self.finish(container, kubelet.config["Entrypoint"] + container["args"])
            assert result.returncode == 0, result.stderr
        with (self.folder / "log").open("w") as log, (self.folder / "info").open("w") as info:
            self.process = self.start(
                self.container,
                kubelet.config["Entrypoint"] + self.container["args"],
                ["--info-fd", str(info.fileno())],
                pass_fds=[info.fileno()],
                stdout=log,
                stderr=log,
            )

    def make_volume(self, volume):
        claim = volume.get("persistentVolumeClaim")
        folder = self.kubelet.folder / claim["claimName"] if claim else self.folder / volume["name"]
        folder.mkdir(parents=True, exist_ok=True)
        if claim:
            (folder / "lost+found").mkdir(0o700, exist_ok=True)
        if secret := volume.get("secret"):
            data = self.kubelet.namespace.secret(secret["secretName"])
            for item in secret["items"]:
                (folder / item["path"]).write_text(data[item["key"]])
                (folder / item["path"]).chmod(secret["defaultMode"])
        elif IS_ROOT:
            os.chown(folder, 0, self.spec["securityContext"]["fsGroup"])
            folder.chmod(0o2775)
        return folder

    def environment(self, container):
        fields = {
            "metadata.name": self.name,
            "spec.nodeName": self.spec["nodeName"],
            "status.podIP": self.address,
        }

        def value(entry):
            if key := entry.get("valueFrom", {}).get("secretKeyRef"):
                return self.kubelet.namespace.secret(key["name"])[key["key"]]
            if "value" in entry:
                return entry["value"]
            path = entry["valueFrom"]["fieldRef"]["fieldPath"]
            label = re.fullmatch(r"metadata\.labels\['(.*)'\]", path)
            return self.pod["metadata"]["labels"].get(label[1], "") if label else fields[path]

        built_in = dict(it.split("=", 1) for it in self.kubelet.config["Env"])
        return built_in | {entry["name"]: value(entry) for entry in container["env"]}

    def start(self, container, command, flags=(), **options):
        root, environment = self.kubelet.root, self.environment(container)
        words = ["bwrap", *flags, "--die-with-parent", "--unshare-user", "--unshare-ipc", "--clearenv"]
        words += ["--uid", str(self.user), "--gid", str(self.user), "--ro-bind", root, "/"]
        words += ["--proc", "/proc", "--dev", "/dev", "--ro-bind", self.kubelet.hosts, "/etc/hosts"]
        words += ["--chdir", self.kubelet.config["WorkingDir"]]
        for mount in container["volumeMounts"]:
            (root / mount["mountPath"][1:]).mkdir(parents=True, exist_ok=True)
            kind = "--ro-bind" if mount.get("readOnly") else "--bind"
            words += [kind, self.volumes[mount["name"]], mount["mountPath"]]
        for name, value in environment.items():
            words += ["--setenv", name, value]
        words += [re.sub(r"\$\((\w+)\)", lambda it: environment[it[1]], word) for word in command]
        user = {"user": self.user, "group": self.user, "extra_groups": []} if IS_ROOT else {}
        return subprocess.Popen(words, text=True, **user, **options)

    def finish(self, container, command, flags=()):
        process = self.start(container, command, flags, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        output = process.communicate()
        return subprocess.CompletedProcess(command, process.returncode, *output)

    def execute(self, *command):
        """As `kubectl exec` does."""
        return self.finish(self.container, command)

    def port(self, name):
        return next(it["containerPort"] for it in self.container["ports"] if it["name"] == name)

    def get(self, port, path, scheme="http", token=None, certificate=None):
        """Returns the status. Like the kubelet, it trusts any certificate."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if certificate:
            context.load_cert_chain(*certificate)
        url = f"{scheme.lower()}://{self.address}:{self.port(port)}{path}"
        request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"} if token else {})
        try:
            with opener(context).open(request, timeout=10) as response:
                return response.status
        except urllib.error.HTTPError as error:
            return error.code

    def passes(self, kind):
        assert self.process.poll() is None, self.log()
        probe = self.container[f"{kind}Probe"]
        if "exec" in probe:
            return self.execute(*probe["exec"]["command"]).returncode == 0
        with suppress(OSError):
            if "httpGet" in probe:
                return 200 <= self.get(**probe["httpGet"]) < 400
            with socket.create_connection((self.address, self.port(probe["tcpSocket"]["port"]))):
                return True
        return False

    def log(self):
        return (self.folder / "log").read_text()

    def pid(self):
        return json.loads((self.folder / "info").read_text())["child-pid"]

    def stop(self):
        os.kill(self.pid(), signal.SIGTERM)
        assert self.process.wait(60) == 0, self.log()

    def kill(self):
        self.process.kill()
        self.process.wait()


class Kubelet(ExitStack):
    def __init__(self, namespace, folder, root, config):
        super().__init__()
        self.namespace, self.folder, self.root, self.config = namespace, folder, root, config
        network = f"127.{random.randrange(1, 255)}.{random.randrange(255)}"
        self.addresses = (f"{network}.{number}" for number in itertools.count(1))
        self.hosts, self.names, self.pods, self.stopped = folder / "hosts", {}, {}, []
        self.hosts.touch()

    def step(self, most=None):
        """Stops, starts and probes the pods, and runs no more than `most`."""
        for name, pod in self.namespace.pods().items():
            if "deletionTimestamp" in pod["metadata"]:
                self.pods.pop(name).stop()
                self.stopped.append(name)
                self.namespace.call("DELETE", f"pods/{name}?gracePeriodSeconds=0")
            elif name in self.pods:
                ready = {"type": "Ready", "status": str(self.pods[name].passes("readiness"))}
                status = {"phase": "Running", "conditions": [ready]}
                self.namespace.call("PATCH", f"pods/{name}/status", {"status": status})
            elif most is None or len(self.pods) < most:
                self.start(name)

    def start(self, name):
        node = list(NODES)[int(name.rsplit("-", 1)[1])]
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": node}}
        self.namespace.call("POST", f"pods/{name}/binding", binding)
        pod, address = self.namespace.call("GET", f"pods/{name}"), next(self.addresses)
        service = self.namespace.call("GET", f"services/{pod['spec']['subdomain']}")["spec"]
        assert service["clusterIP"] == "None" and service["publishNotReadyAddresses"]
        assert service["selector"].items() <= pod["metadata"]["labels"].items()
        host = f"{pod['spec']['hostname']}.{pod['spec']['subdomain']}.{self.namespace.name}.svc.cluster.local"
        self.names[host] = address
        with self.hosts.open("r+") as hosts:  # Never truncated, since pods read it meanwhile.
            hosts.write("".join(f"{address:15} {host}\n" for host, address in self.names.items()))
        started = self.pods[name] = Pod(self, pod, address)
        self.callback(started.kill)
        wait_until(lambda: started.passes("startup"), started.log)

    def run_until(self, is_so, most=None):
        logs = lambda: "\n".join(f"{name}:\n{pod.log()}" for name, pod in self.pods.items())  # noqa: E731
        wait_until(lambda: self.step(most) or is_so(), logs)

    def roll_out(self):
        def is_done():
            stateful_set = self.namespace.stateful_set()
            status, wanted = stateful_set["status"], stateful_set["spec"]["replicas"]
            counts = {status.get(it, 0) for it in ("replicas", "readyReplicas", "updatedReplicas")}
            return status.get("observedGeneration") == stateful_set["metadata"]["generation"] and counts == {
                wanted
            }

        self.run_until(is_done)
