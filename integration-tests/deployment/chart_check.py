"""`make test-chart`: the Helm chart against a real control plane, with no kubelet.

It needs helm, kubectl, etcd, kube-apiserver, kube-controller-manager, kube-scheduler and openssl.
"""

import base64
import contextlib
import json
import shlex
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import pytest
import yaml
from harness import CHECKOUT, LAUNCHER, wait_until
from pages import run_page

CHART = CHECKOUT / "deploy/chart"
PODS = "/api/v1/namespaces/test/pods"
LEAST = {"image": "text-gen:cpu", "model": "a/b"}
MOST = LEAST | {
    "args": ["--max-batch-size", 8],
    "secret": "keys",
    "gpus": 2,
    "resources": {"limits": {"memory": "64Gi"}},
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "cacheClaim": "models",
    "autoscaling": {"enabled": True},
}


def helm(command, values):
    arguments = ["helm", *command, CHART, "--kube-version", "1.30.0", "--values", "-"]
    return subprocess.run(arguments, input=json.dumps(values), capture_output=True, text=True, timeout=120)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def cluster(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("cluster"), free_port()
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True)
    (folder / "tokens").write_text("sesame,test,0,system:masters\n")
    etcd = (
        f"etcd --data-dir etcd --listen-client-urls {clients} --advertise-client-urls {clients} --listen-peer-urls "
        f"{peers} --initial-advertise-peer-urls {peers} --initial-cluster default={peers}"
    )
    api = (
        f"kube-apiserver --etcd-servers {clients} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 "
        f"--endpoint-reconciler-type none --secure-port {port} --cert-dir . --token-auth-file tokens "
        "--service-account-key-file key --service-account-signing-key-file key --service-account-issuer test "
        "--service-cluster-ip-range 10.0.0.0/24"
    )
    with contextlib.ExitStack() as stack:
        for command in (etcd, api):
            stack.callback(stack.enter_context(subprocess.Popen(command.split(), cwd=folder)).kill)
        options = {"headers": {"authorization": "Bearer sesame"}, "verify": False, "trust_env": False, "timeout": 60}
        client = stack.enter_context(httpx.Client(base_url=f"https://127.0.0.1:{port}", **options))

        def is_ready():
            with contextlib.suppress(httpx.TransportError):
                return client.get("/readyz").is_success

        wait_until(is_ready, "the API server")
        # The server then warns of anything that the strictest standard for pods forbids.
        labels = {"pod-security.kubernetes.io/warn": "restricted"}
        client.post("/api/v1/namespaces", json={"metadata": {"name": "test", "labels": labels}}).raise_for_status()
        client.folder = folder
        yield client


@pytest.fixture
def kubeconfig(cluster):
    """Starts the controllers and the scheduler, and adds a node with two GPUs."""
    server = {"server": str(cluster.base_url), "insecure-skip-tls-verify": True}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": "sesame"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "test"}}],
        "current-context": "test",
    }
    (path := cluster.folder / "kubeconfig").write_text(json.dumps(config))
    status = {"capacity": {"cpu": "8", "memory": "64Gi", "pods": "10", "nvidia.com/gpu": "2"}}
    cluster.post("/api/v1/nodes", json={"metadata": {"name": "node"}, "status": status}).raise_for_status()
    patch(cluster, "/api/v1/nodes/node", {"spec": {"taints": None}}).raise_for_status()
    with contextlib.ExitStack() as stack:
        for command in ("kube-controller-manager --controllers deployment,replicaset,serviceaccount", "kube-scheduler"):
            arguments = [*command.split(), "--kubeconfig", path, "--secure-port", "0", "--leader-elect=false"]
            stack.callback(stack.enter_context(subprocess.Popen(arguments)).kill)
        yield path


def patch(cluster, path, change):
    return cluster.patch(path, content=json.dumps(change), headers={"content-type": "application/merge-patch+json"})


def play_kubelet(cluster):
    """Ends the pods that are told to stop, and readies those that have a node. Gives the ready ones' images."""
    ready = []
    for pod in cluster.get(PODS).json()["items"]:
        path = f"{PODS}/{pod['metadata']['name']}"
        if "deletionTimestamp" in pod["metadata"]:
            cluster.delete(path, params={"gracePeriodSeconds": 0})
        elif pod["status"]["phase"] == "Running":
            ready.append(pod["spec"]["containers"][0]["image"])
        elif "nodeName" in pod["spec"]:
            status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
            patch(cluster, f"{path}/status", {"status": status})
    return ready


def create(cluster, thing):
    group = "/api/v1" if thing["apiVersion"] == "v1" else f"/apis/{thing['apiVersion']}"
    path = f"{group}/namespaces/test/{thing['kind'].lower()}s"
    return cluster.post(path, params={"dryRun": "All", "fieldValidation": "Strict"}, json=thing)


@pytest.mark.parametrize(("values", "count"), [(LEAST, 2), (MOST, 3)], ids=["least", "most"])
def test_the_api_server_and_the_launcher_take_what_is_rendered(cluster, values, count):
    assert (lint := helm(["lint", "--strict"], values)).returncode == 0, lint.stdout
    things = {thing["kind"]: thing for thing in yaml.safe_load_all(helm(["template", "llm"], values).stdout)}
    assert len(things) == count
    for thing in things.values():
        reply = create(cluster, thing)
        assert (reply.status_code, reply.headers.get("warning")) == (201, None), reply.text
    [container] = things["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert container["resources"] == ({"limits": {"memory": "64Gi", "nvidia.com/gpu": 2}} if values is MOST else {})
    assert subprocess.run([LAUNCHER, *container["args"], "--help"], capture_output=True).returncode == 0

    container["livenesProbe"] = {}
    assert create(cluster, things["Deployment"]).status_code == 400


def test_a_missing_model_is_named():
    assert "Set model" in helm(["template", "llm"], {"image": "a"}).stderr


def rendered(values, *flags):
    done = helm(["template", "llm", *flags], values)
    assert done.returncode == 0, done.stderr
    return {thing["kind"]: thing for thing in yaml.safe_load_all(done.stdout)}


def test_a_release_that_holds_every_gpu_can_be_upgraded(cluster, kubeconfig):
    def upgrade(image, **values):
        command = ["helm", "upgrade", "--install", "llm", CHART, "--kubeconfig", kubeconfig, "--values", "-"]
        values = LEAST | {"image": image, "gpus": 1, "pods": 2} | values
        subprocess.run(command, input=json.dumps(values), text=True, timeout=120, check=True)

    def has_become(image):
        serving.append(len(ready := play_kubelet(cluster)))
        return ready == [image] * 2

    upgrade("first")
    serving = []
    wait_until(lambda: has_become("first"), "the first pods")
    serving.clear()
    upgrade("second")
    wait_until(lambda: has_become("second"), "the new pods")
    assert min(serving) == 1

    # This shows that the node has no room, and so that the upgrade above needed none.
    upgrade("third", surge=True)
    wait_until(lambda: "Insufficient nvidia.com/gpu" in cluster.get(PODS).text, "a pod that does not fit")
    assert play_kubelet(cluster) == ["second"] * 2


def add_monitoring_kind(cluster, kind):
    """Stands in for one of the Prometheus Operator's kinds, with any content. Gives the path of its objects."""
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
    spec["versions"] = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
    definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
    cluster.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", json=definition).raise_for_status()
    wait_until(lambda: plural in cluster.get(f"/apis/{group}/v1").text, kind)
    return f"/apis/{group}/v1/namespaces/test/{plural}"


def test_the_guide_installs_updates_and_rolls_back(cluster, kubeconfig, tmp_path):
    monitors, rules = (add_monitoring_kind(cluster, kind) for kind in ("PodMonitor", "PrometheusRule"))
    (tmp_path / "deploy").symlink_to(CHART.parent)
    # helm and kubectl keep their caches in the home folder.
    before = f"export KUBECONFIG={shlex.quote(str(kubeconfig))} HOME=$PWD"
    options = {"skip": ["docker build", "kubectl port-forward"], "before": before, "seconds": 120}
    with ThreadPoolExecutor() as pool:
        page = pool.submit(run_page, "docs/guides/kubernetes.md", tmp_path, after='echo "key $API_KEY"', **options)
        while not wait([page], timeout=0.1).done:
            play_kubelet(cluster)
    printed = page.result()
    assert printed.count("successfully rolled out") == 3 and "PodSecurity" not in printed

    # Kubernetes takes the first ReplicaSet back as the third revision.
    sets = cluster.get("/apis/apps/v1/namespaces/test/replicasets").json()["items"]
    revisions = {one["metadata"]["annotations"]["deployment.kubernetes.io/revision"]: one for one in sets}
    [[updated], [restored]] = (revisions[number]["spec"]["template"]["spec"]["containers"] for number in "23")
    assert updated["image"] == "registry.example.com/text-gen:2"
    assert play_kubelet(cluster) == ["registry.example.com/text-gen:1"] * 2
    assert subprocess.run([LAUNCHER, *restored["args"], "--help"], capture_output=True).returncode == 0

    [name] = [source["secretRef"]["name"] for source in restored["envFrom"]]
    key = base64.b64decode(cluster.get(f"/api/v1/namespaces/test/secrets/{name}").json()["data"]["API_KEY"]).decode()
    assert len(key) == 64 and f"key {key}\n" in printed
    [endpoint] = cluster.get(f"{monitors}/text-gen").json()["spec"]["podMetricsEndpoints"]
    assert endpoint["authorization"]["credentials"] == {"name": name, "key": "API_KEY"}
    assert cluster.get(f"{rules}/text-gen").json()["spec"] == yaml.safe_load((CHART.parent / "alerts.yaml").read_text())


@pytest.mark.parametrize(
    ("values", "surge"),
    [({}, "25%"), ({"surge": False}, 0), ({"resources": {"limits": {"nvidia.com/mig-1g.10gb": 1}}}, 0)],
)
def test_only_pods_without_devices_get_their_successors_first(values, surge):
    assert rendered(LEAST | values)["Deployment"]["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == surge


def test_pods_are_scaled_on_their_open_requests():
    [metric] = rendered(MOST)["HorizontalPodAutoscaler"]["spec"]["metrics"]
    assert (metric["pods"]["metric"]["name"], metric["pods"]["target"]["averageValue"]) == ("tgi_open_requests", "32")
    assert (
        "openRequests" in helm(["template", "llm"], LEAST | {"autoscaling": {"enabled": True, "queueSize": 4}}).stderr
    )


@pytest.mark.parametrize(
    ("args", "target", "can_be_passed"),
    [
        (["--max-concurrent-requests", 32], 32, False),
        (["--max-batch-size", 64, "--max-concurrent-requests=35"], 32, False),
        (["--max-concurrent-requests=36"], 32, True),
        ([], 128, False),
        (["--max-concurrent-requests", "512"], 128, True),
    ],
)
def test_a_target_that_a_full_pod_cannot_pass_is_refused(args, target, can_be_passed):
    done = helm(["template", "llm"], LEAST | {"args": args, "autoscaling": {"enabled": True, "openRequests": target}})
    assert (done.returncode == 0, "Lower autoscaling.openRequests" in done.stderr) == (can_be_passed, not can_be_passed)


def test_where_the_prometheus_operator_runs_its_scrapes_carry_the_key():
    def endpoints(values):
        monitor = rendered(values, "--api-versions", "monitoring.coreos.com/v1/PodMonitor").get("PodMonitor")
        return monitor and monitor["spec"]["podMetricsEndpoints"]

    assert endpoints(MOST) == [{"port": "http", "authorization": {"credentials": {"name": "keys", "key": "API_KEY"}}}]
    assert endpoints(MOST | {"podMonitor": {"key": "", "labels": {"release": "prometheus"}}}) == [{"port": "http"}]
    assert endpoints(LEAST | {"podMonitor": {"enabled": True}}) == [{"port": "http"}]
    assert endpoints(LEAST) is endpoints(MOST | {"podMonitor": {"enabled": False}}) is None
