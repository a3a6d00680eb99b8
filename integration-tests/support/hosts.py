"""Machines for a Ray cluster: each has its own network, processes, name and disk, and ends with the test's process.

They are joined by a bridge in the network namespace that the test was started in, which has no way out.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
from harness import Server, wait_until

HEAD = "10.77.0.1:6379"
OWN_ADDRESS = "10.77.0.254"
# The bridge has this one too, but no host has a route to it.
UNROUTED_ADDRESS = "10.78.0.254"
# The `ray` command. To learn its own address it would look up the route to a public one, even when it has been told.
_RAY = """
import os, socket
from ray._private import services
from ray.scripts.scripts import main
services.node_ip_address_from_perspective = lambda _: socket.gethostbyname(socket.gethostname())
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # The same for its daemons.
main()
"""
# The first process of a host. It reaps orphans, and when it ends the kernel kills all the others.
_INIT = "import signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(flush=True); sys.stdin.read()"


def ip(words):
    return subprocess.run(["ip", *words.split()], check=True, stdout=subprocess.PIPE, text=True, timeout=60).stdout


def make_network():
    assert not ip("link show up"), "this needs a network namespace of its own: run `make test-cluster`"
    for words in [
        "link set lo up",
        "link add lan type bridge",
        f"addr add {OWN_ADDRESS}/24 dev lan",
        "link set lan up",
    ]:
        ip(words)
    ip(f"addr add {UNROUTED_ADDRESS}/24 dev lan")


class Host:
    """`disk` is an empty folder. Under that one path, every host has files of its own."""

    def __init__(self, number, disk, model=None):
        self.address, self._port = f"10.77.0.{number}", f"port{number}"
        self.is_cut_off = False
        flags = ["--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        self._holder = subprocess.Popen(
            ["unshare", *flags, sys.executable, "-c", _INIT], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline(), "cannot make namespaces"
        [self._init] = psutil.Process(self._holder.pid).children()
        self.files = Path(f"/proc/{self._init.pid}/root{disk}")
        self.env = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": os.pathsep.join(filter(None, [f"{disk}/site", os.environ.get("PYTHONPATH")])),
            "HOME": str(disk),
            "TMPDIR": str(disk),
            "HF_HUB_OFFLINE": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": disk.name * 4,
            "RAY_worker_niceness": "0",
        }
        ip(f"link add {self._port} type veth peer name eth0 netns {self._init.pid}")
        ip(f"link set {self._port} master lan up")
        setup = f"""
            mount -t tmpfs disk "$HOME"; mount -t tmpfs shm /dev/shm; cd; mkdir site model
            hostname host{number}; echo 127.0.0.1 localhost > hosts; echo {self.address} host{number} >> hosts
            mount --bind hosts /etc/hosts; mount --bind /dev/null /etc/resolv.conf
            ip link set lo up; ip addr add {self.address}/24 dev eth0; ip link set eth0 up
        """
        self.run("sh", "-ec", setup)
        # Without this file Ray's head asks the clouds' metadata services where it runs, even with usage stats off.
        (self.files / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        for path in model.iterdir() if model else ():
            (self.files / "model" / path.name).symlink_to(path)

    def enter(self):
        return ["nsenter", f"--target={self._init.pid}", "--net", "--uts", "--pid", "--mount", "--"]

    def run(self, *command):
        done = subprocess.run([*self.enter(), *command], env=self.env, capture_output=True, text=True, timeout=180)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start_ray(self, *flags):
        flags = ["--object-store-memory=80000000", f"--node-ip-address={self.address}", *flags]
        command = [sys.executable, "-c", _RAY, "start", *flags]
        # Into a file, since Ray's daemons would keep a pipe open.
        self.run("sh", "-c", '"$@" > ~/ray.log 2>&1 || { cat ~/ray.log; exit 1; }', "sh", *command)

    def processes(self, word=""):
        """Those that have `word` in their command line."""
        own, found = Path(f"/proc/{self._init.pid}/ns/pid").readlink(), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if Path(f"/proc/{process.pid}/ns/pid").readlink() == own and word in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def shards(self):
        return self.processes("text_gen serve")

    def tries_to_leave(self):
        """How often the kernel has been asked for a route that there is not."""
        names, values = Path(f"/proc/{self._init.pid}/net/snmp").read_text().splitlines()[:2]
        return int(dict(zip(names.split(), values.split(), strict=True))["OutNoRoutes"])

    def cut_off(self):
        """Its packets vanish, and nothing tells either side."""
        ip(f"link set {self._port} nomaster")
        self.is_cut_off = True

    def stop(self):
        """All its processes are killed at once."""
        self._holder.communicate(timeout=60)
        # The kernel frees a namespace's links only when its last connections have timed out.
        subprocess.run(["ip", "link", "del", self._port], capture_output=True, timeout=60)


class ServerOn(Server):
    """A launcher on a host. `process` is only the nsenter that waits for it."""

    def __init__(self, host, *flags, env=None, **options):
        super().__init__("--hostname", host.address, *flags, **options)
        self.command, self.env = [*host.enter(), *self.command], host.env | (env or {})

    def signal(self, number):
        for launcher in psutil.Process(self.process.pid).children():
            launcher.send_signal(number)

    def __exit__(self, *exception):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
            self.signal(signal.SIGKILL)
        super().__exit__(*exception)


class Cluster:
    """A head that has neither CPUs nor the model, and workers that have one CPU and a copy each."""

    def __init__(self, disk, model):
        self._disk, self._model, self._numbers = disk, model, iter(range(1, 250))
        self.model = disk / "model"
        self.hosts, self.workers = [], []

    def add_host(self, model=None):
        self.hosts.append(Host(next(self._numbers), self._disk, model))
        return self.hosts[-1]

    def start(self):
        self.head = self.add_host()
        self.head.start_ray(
            "--head", "--num-cpus=0", "--num-gpus=0", "--include-dashboard=false", "--disable-usage-stats"
        )

    def add_worker(self):
        host = self.add_host(self._model)
        host.start_ray(f"--address={HEAD}", "--num-cpus=1", "--num-gpus=0")
        self.workers.append(host)
        return host

    def remove(self, host):
        tries = host.tries_to_leave()
        host.stop()
        self.hosts.remove(host)
        self.workers = [one for one in self.workers if one is not host]
        assert not tries, f"{host.address} tried to reach an address outside the cluster"

    def serve(self, *flags, **options):
        return ServerOn(self.head, "--ray-address", HEAD, *flags, **{"model": self.model} | options)

    def busy_workers(self):
        return [host for host in self.workers if host.shards()]

    def state(self):
        """How many nodes Ray takes to be alive, and how many placement groups it keeps."""
        program = f"""if True:
            import ray
            ray.init("{HEAD}")
            groups = ray.util.placement_group_table().values()
            nodes, kept = sum(node["Alive"] for node in ray.nodes()), sum(one["state"] != "REMOVED" for one in groups)
            print(f"state {{nodes}} {{kept}}")
        """
        # Ray prints its notices, such as that of a dead node, on the same stream.
        return tuple(map(int, re.search(r"state (\d+) (\d+)", self.head.run(sys.executable, "-c", program)).groups()))

    def wait_until_idle(self):
        """No host has a process or a file of text-gen's, and Ray has no placement group and no host that is gone."""
        for host in self.hosts:
            wait_until(
                lambda host=host: not host.processes("text_gen") + host.processes("ray::Agent"), "an idle host", 30
            )
            wait_until(lambda host=host: not list(host.files.glob("text-gen-*")), "its folders to go", 30)
        wait_until(lambda: self.state() == (len(self.workers) + 1, 0), "Ray to be idle")
