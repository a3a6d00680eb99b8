"""`make test-monitoring`: the dashboard and the alerts in a real Prometheus, which scrapes a server under load.

The rules' windows and waits are shortened so that a minute passes in a second. Their thresholds are as shipped.
"""

import contextlib
import itertools
import json
import math
import os
import re
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml
from harness import CHECKOUT, FAULTY, Server, wait_until

DEPLOY = CHECKOUT / "deploy"
RULES = (DEPLOY / "alerts.yaml").read_text()
ALERTS = {rule["alert"] for group in yaml.safe_load(RULES)["groups"] for rule in group["rules"]}
DASHBOARD = json.loads((DEPLOY / "dashboard.json").read_text())
KEY = {"authorization": "Bearer sesame"}
CRASH = "w13 w13"
DRAFTED = {"max_tokens": 20, "allowed_token_ids": [20, 21, 22, 23]}
pytestmark = pytest.mark.timeout(900)


class Prometheus:
    def __init__(self, client):
        self.client, self.seen = client, set()

    def get(self, path, **parameters):
        reply = self.client.get(f"/api/v1/{path}", params=parameters)
        assert reply.is_success and not reply.json().get("warnings"), reply.text
        return reply.json()["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.get("query", query=query)["result"]]

    def alerts(self, *states):
        return {one["labels"]["alertname"]: one for one in self.get("alerts")["alerts"] if one["state"] in states}

    def await_alert(self, name):
        alert = wait_until(lambda: self.alerts("firing").get(name), name)
        assert alert["labels"]["instance"] in alert["annotations"]["summary"]
        self.seen.add(name)

    def await_calm(self):
        wait_until(lambda: not self.alerts("pending", "firing"), "every alert to end")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def scraping(folder, server_port):
    """With the shipped configuration, but for its target, its key, and a job's name that gives nothing away."""
    config, address = yaml.safe_load((DEPLOY / "prometheus.yaml").read_text()), f"127.0.0.1:{free_port()}"
    config["global"] = {"evaluation_interval": "500ms"}
    config["scrape_configs"][0] |= {
        "job_name": "pods",
        "scrape_interval": "1s",
        "authorization": {"credentials": "sesame"},
        "static_configs": [{"targets": [f"127.0.0.1:{server_port}"]}],
    }
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    (folder / "alerts.yaml").write_text(re.sub(r"(?<=[\[ ])(\d+)m\b", r"\1s", RULES))
    with (
        subprocess.Popen(["prometheus", f"--web.listen-address={address}", "--log.level=warn"], cwd=folder) as process,
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as client,
    ):

        def is_ready():
            assert process.poll() is None
            with contextlib.suppress(httpx.TransportError):
                return client.get("/-/ready").is_success

        try:
            wait_until(is_ready, "Prometheus")
            yield Prometheus(client)
        finally:
            process.terminate()


@contextlib.contextmanager
def load(server, clients, prompt, pause=0.2, **fields):
    """`prompt` is given a number that no other request has."""
    stop, numbers = threading.Event(), itertools.count()

    def work():
        while not stop.wait(pause):
            body = {"prompt": prompt(next(numbers)), "temperature": 0, "ignore_eos": True} | fields
            server.client.post("/v1/completions", json=body, headers=KEY)

    with ThreadPoolExecutor(clients) as pool:
        workers = [pool.submit(work) for _ in range(clients)]
        try:
            yield
        finally:
            stop.set()
        for worker in workers:
            worker.result()


def expanded(query):
    """As Grafana sends it, with "All" chosen."""
    return query.replace("$__rate_interval", "10s").replace("$job", ".+").replace("$instance", ".+")


def check_the_dashboard(prometheus, server):
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", expanded(variable["query"])).groups()
        assert len(prometheus.get(f"label/{label}/values", **{"match[]": series})) == 1
    queries = {
        (panel["title"], target["legendFormat"]): expanded(target["expr"])
        for panel in DASHBOARD["panels"]
        for target in panel["targets"]
    }
    # Every token is in the prompt, so whatever the model says gets a draft.
    with load(server, 1, lambda _: " ".join(f"w{20 + number % 4}" for number in range(40)), **DRAFTED):
        wait_until(lambda: prometheus.values("tgi_request_success offset 11s > 0"), "a window full of load")
        for name, query in queries.items():
            wait_until(lambda query=query: (found := prometheus.values(query)) and all(map(math.isfinite, found)), name)
        shown = {name: sum(prometheus.values(query)) for name, query in queries.items()}
    assert shown["Tokens in a request", "Generated"] == pytest.approx(DRAFTED["max_tokens"])
    assert shown["Tokens in a request", "Prompt"] == pytest.approx(40, rel=0.05)
    finished, generated = shown["Requests a second", "Finished"], shown["Tokens a second", "Generated"]
    assert generated == pytest.approx(DRAFTED["max_tokens"] * finished, rel=0.2)
    assert shown["Prefix cache and drafts", "Prefix cache hits"] == pytest.approx(32 / 40, rel=0.2)
    assert shown["Failures a second", "{{err}}"] == 0 and shown["Replicas that serve", "{{instance}}"] == 1


def test_the_dashboard_shows_the_load_and_each_alert_fires_on_its_fault_and_not_before(tiny, tmp_path):
    port, hold = free_port(), tmp_path / "hold"
    flags = ["--port", port, "--max-concurrent-requests", 8, "--max-batch-total-tokens", 256, "--max-restarts", 100]
    env = FAULTY | {"HOLD": hold, "API_KEY": "sesame", "STEADY_CLOCK": 1}
    hold.touch()
    with scraping(tmp_path, port) as prometheus:
        with Server(*flags, model=tiny, env=env, wait=False) as server:
            prometheus.await_alert("TextGenSlowStart")
            assert prometheus.alerts("pending", "firing").keys() == {"TextGenSlowStart"}
            hold.unlink()
            server.wait_until_ready()
            prometheus.await_calm()

            check_the_dashboard(prometheus, server)
            assert not prometheus.values('count_over_time(ALERTS{alertname!="TextGenSlowStart"}[1h])')

            # Each fits the cache, but no two do to their end.
            with load(server, 4, lambda number: f"w{20 + number % 200}", max_tokens=200):
                prometheus.await_alert("TextGenCacheTooSmall")

            hold.touch()
            os.kill(server.children()["shard 0"], signal.SIGKILL)
            with load(server, 10, lambda _: "w5", max_tokens=1):
                prometheus.await_alert("TextGenNoShards")
                prometheus.await_alert("TextGenOverloaded")
                wait_until(lambda: prometheus.values("max_over_time(tgi_shard_groups[14s]) == 0"), "a long wait")
                # Quick requests after them would hide the slow ones.
                threading.Timer(0.5, hold.unlink).start()
            prometheus.await_alert("TextGenSlowFirstToken")

            with load(server, 1, lambda _: CRASH, max_tokens=1):
                prometheus.await_alert("TextGenRequestsFailing")
                prometheus.await_alert("TextGenShardsRestarting")
        prometheus.await_alert("TextGenDown")
        rules = [rule for group in prometheus.get("rules")["groups"] for rule in group["rules"]]
        assert {rule["health"] for rule in rules} == {"ok"} and prometheus.seen == ALERTS


def test_the_manual_lists_every_alert():
    assert set(re.findall(r"`(TextGen\w+)`", (CHECKOUT / "docs/monitoring.md").read_text())) == ALERTS
