"""The chart, as a real API server and its controllers take it."""

import base64
import json

import pytest
import recore
from control_plane import CHART, Namespace
from local_cluster.process import wait_until

AWKWARD = 'a: "b" # {{ c }}\n- d'
URL = "etcd://a.test:2379,[::1]:2379/007"

VALUES = {
    "default": {},
    "open": {"tokens": {"enabled": False}, "servers": 1, "cluster": {"url": URL, "replicas": 1}},
    "stopped": {"servers": 0},
    "tls": {"tls": {"secret": "tls"}, "tokens": {"secret": "own"}, "metrics": {"annotations": True}},
    "everything": {
        "image": {"repository": "registry.test:5000/a", "tag": "1.10", "pullSecrets": ["007"]},
        "cluster": {"url": URL, "replicas": 3, "keep": 1_000_000},
        "servers": 100,
        "resources": {"limits": {"memory": "1Ti", "cpu": 64}},
        "storage": {"size": "4Ti", "className": "true"},
        "tokens": {"secret": "1e3"},
        "tls": {"secret": "no", "mutual": True},
        "etcd": {"caSecret": "null", "certificateSecret": "0x1", "passwordSecret": "off"},
        "antiAffinity": "preferred",
        "zoneLabel": "example.test/rack",
        "extraArgs": ["--threads", "8", AWKWARD],
        "extraEnv": [{"name": "RECORE_LOG", "value": "off"}],
        "podAnnotations": {"note": AWKWARD},
        "nodeSelector": {"ssd": "true"},
        "tolerations": [{"key": "storage", "operator": "Exists"}],
        "priorityClassName": "high",
    },
}


@pytest.fixture(scope="module")
def empty(control_plane):
    return Namespace(control_plane)


def dry_run(namespace, release="recore", **values):
    """Returns the objects by kind. Unknown fields and breaches of pod security are errors."""
    rendered = namespace.render(release, **values)
    assert rendered.returncode == 0, rendered.stderr
    words = ["apply", "--dry-run=server", "--warnings-as-errors", "--output=json", "--filename=-"]
    applied = namespace.kubectl(*words, stdin=rendered.stdout)
    assert applied.returncode == 0, applied.stderr
    return {it["kind"]: it for it in json.loads(applied.stdout)["items"]}


def server_of(objects):
    return objects["StatefulSet"]["spec"]["template"]["spec"]["containers"][0]


@pytest.mark.parametrize("name", VALUES)
def test_the_api_server_takes_it(empty, name):
    generated = set() if "tokens" in VALUES[name] else {"Secret"}
    assert (
        set(dry_run(empty, **VALUES[name])) == {"StatefulSet", "Service", "PodDisruptionBudget"} | generated
    )


@pytest.mark.parametrize(
    "values, message",
    [
        ({"podSecurityContext": {"runAsUser": 0}}, "violate PodSecurity"),
        ({"tolerations": [{"kye": "storage"}]}, "unknown field"),
    ],
)
def test_the_dry_run_finds_faults(empty, values, message):
    with pytest.raises(AssertionError, match=message):
        dry_run(empty, **values)


def test_values_stay_text(empty):
    objects = dry_run(empty, **VALUES["everything"])
    pod, server = objects["StatefulSet"]["spec"]["template"], server_of(objects)
    assert server["image"] == "registry.test:5000/a:1.10"
    assert server["args"][-3:] == ["--threads", "8", AWKWARD]
    assert pod["metadata"]["annotations"]["note"] == AWKWARD
    assert pod["spec"]["initContainers"][0]["args"][2:] == [URL, "--replicas=3", "--keep=1000000"]
    secrets = {it["secret"]["secretName"] for it in pod["spec"]["volumes"] if "secret" in it}
    assert secrets == {"1e3", "no", "null", "0x1", "off"}


def test_the_default_image_is_this_release(empty):
    assert server_of(dry_run(empty, "true"))["image"] == f"registry.test/recore:{recore.__version__}"


@pytest.mark.parametrize(
    "limit, percent, budget",
    [("512Mi", 50, 256 << 20), ("10G", 70, 7 * 10**9), ("2Ti", 75, 3 << 39)],
)
def test_the_budget_is_a_share_of_the_limit(empty, limit, percent, budget):
    objects = dry_run(empty, resources={"limits": {"memory": limit}}, budgetPercent=percent)
    assert f"--memory={budget}" in server_of(objects)["args"]


@pytest.mark.parametrize(
    "values, message",
    [
        ({"image": {}}, "set image.repository"),
        ({"image": {"repository": "a", "tag": 1.1}}, "/image/tag"),
        ({"cluster": {}}, "set cluster.url"),
        ({"cluster": {"url": "etcd://etcd.test/store"}}, "set cluster.url"),
        ({"cluster": {"url": "etcd://user:password@etcd.test:2379/store"}}, "set cluster.url"),
        ({"cluster": {"url": URL, "replicas": 9}}, "/cluster/replicas"),
        ({"servers": 1}, "at least cluster.replicas"),
        ({"replicaCount": 5}, "replicaCount"),
        ({"resources": {"limits": None}}, "resources.limits.memory must be"),
        ({"resources": {"limits": {"memory": "4GB"}}}, "resources.limits.memory must be"),
        ({"resources": {"limits": {"memory": "256Mi"}}}, "must leave 128Mi"),
        ({"budgetPercent": 100}, "/budgetPercent"),
        ({"tokens": {"enabled": "false"}}, "/tokens/enabled"),
        ({"tokens": {"enabled": None}}, "'enabled'"),
        ({"tokens": {"enabled": False, "secret": "own"}}, "needs tokens.enabled"),
        ({"tls": {"mutual": True}}, "needs tls.secret"),
        ({"etcd": {"certificateSecret": "own"}}, "needs etcd.caSecret"),
        ({"release": "recore.v2"}, "name the release otherwise"),
        ({"release": "a" * 46}, "name the release otherwise"),
    ],
)
def test_bad_values_are_explained(empty, values, message):
    result = empty.render(**values)
    assert result.returncode != 0 and message in result.stderr


def test_a_pod_monitor_has_what_the_metrics_ask_for(empty):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    stub = {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": "PodMonitor", "plural": "podmonitors"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    definition = {"metadata": {"name": "podmonitors.monitoring.coreos.com"}, "spec": stub}
    empty.control_plane.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    wait_until(lambda: empty.kubectl("get", "podmonitors").returncode == 0)

    metrics = {"podMonitor": {"enabled": True, "labels": {"release": "1"}}}
    monitor = dry_run(empty, metrics=metrics, tls={"secret": "tls", "mutual": True})["PodMonitor"]
    [endpoint] = monitor["spec"]["podMetricsEndpoints"]
    assert monitor["metadata"]["labels"]["release"] == "1"
    assert endpoint["authorization"]["credentials"] == {"name": "recore-tokens", "key": "read-token"}
    assert endpoint["scheme"] == "https"
    assert set(endpoint["tlsConfig"]) == {"serverName", "ca", "cert", "keySecret"}


def test_an_install_makes_all_pods_at_once_and_an_upgrade_keeps_them(namespace):
    namespace.install()
    wait_until(lambda: len(namespace.pods()) == 3, namespace.stateful_set)
    revision = namespace.stateful_set()["status"]["updateRevision"]

    namespace.install(servers=4)
    wait_until(lambda: len(namespace.pods()) == 4, namespace.stateful_set)
    assert namespace.stateful_set()["status"]["updateRevision"] == revision

    assert namespace.helm("uninstall", "recore").returncode == 0
    claims = namespace.call("GET", "persistentvolumeclaims")["items"]
    assert [it["metadata"]["name"] for it in claims] == [f"data-recore-{number}" for number in range(4)]


def test_tokens_are_generated_once(namespace):
    notes = namespace.install()
    tokens = namespace.secret("recore-tokens")
    assert len(set(tokens.values())) == 2 and all(len(it) == 48 and it not in notes for it in tokens.values())
    namespace.install(budgetPercent=50)
    assert namespace.secret("recore-tokens") == tokens

    namespace.call("PATCH", "secrets/recore-tokens", {"data": {"token": base64.b64encode(b"new").decode()}})
    namespace.install()
    assert namespace.helm("uninstall", "recore").returncode == 0
    namespace.install()
    assert namespace.secret("recore-tokens") == tokens | {"token": "new"}


def test_helm_finds_no_lint(empty):
    values = json.dumps(VALUES["everything"])
    result = empty.helm("lint", "--strict", CHART, "--values=-", stdin=values)
    assert result.returncode == 0, result.stdout
