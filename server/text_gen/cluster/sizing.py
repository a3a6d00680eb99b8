"""How much of a cluster a replica takes, and whether all of them fit."""

from collections.abc import Sequence
from dataclasses import dataclass

from text_gen.checkpoint.files import some
from text_gen.cluster.job import Bundle, ClusterRequest
from text_gen.errors import Failure


@dataclass(frozen=True)
class Host:
    id: str
    address: str
    # As Ray counts them, whether or not they are in use.
    cpus: int
    gpus: int

    def capacity(self, bundle: Bundle) -> int:
        """How many replicas fit here."""
        by_cpus = self.cpus // bundle.cpus
        return min(by_cpus, self.gpus // bundle.gpus) if bundle.gpus else by_cpus

    def divisor(self, bundle: Bundle, real_cpus: int) -> int:
        """The part of the machine that a replica may use. Ray only counts, and may have been given part of it."""
        if bundle.gpus:
            return self.gpus // bundle.gpus
        return max(self.capacity(bundle), real_cpus // (bundle.cpus + 1) + 1)


def choose_bundle(request: ClusterRequest, hosts: Sequence[Host]) -> Bundle:
    """Refuses a cluster that is too small, unless it has been given time to grow."""

    def room(bundle: Bundle) -> int:
        return sum(host.capacity(bundle) for host in hosts)

    on_gpu = request.device == "cuda" or (request.device == "auto" and any(host.gpus for host in hosts))
    bundle = Bundle(request.cpus or request.shards, request.shards * on_gpu)
    if not on_gpu and not request.cpus:
        larger = (Bundle(cpus, 0) for cpus in range(max((host.cpus for host in hosts), default=0), bundle.cpus, -1))
        bundle = next((one for one in larger if room(one) >= request.replicas), bundle)
    if room(bundle) < request.replicas and not request.wait:
        have = some([f"{host.address} has {str(Bundle(host.cpus, host.gpus)) or 'nothing'}" for host in hosts])
        raise Failure(
            f"The Ray cluster is too small for {request.replicas} replica{'s' * (request.replicas > 1)}",
            f"each needs {bundle} on one host, so there is room for {room(bundle)}: {have}",
            "Add hosts, or lower --num-replicas, --num-shard or --ray-cpus. If it grows on demand, pass --ray-wait",
        )
    return bundle
