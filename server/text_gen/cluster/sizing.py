"""How much of a cluster a replica takes, and whether all of them fit."""

from collections.abc import Sequence
from dataclasses import dataclass

from text_gen.checkpoint.files import some
from text_gen.cluster.job import Request, Share
from text_gen.errors import Failure


@dataclass(frozen=True)
class Host:
    id: str
    address: str
    # As Ray counts them, whether or not they are in use.
    cpus: int
    gpus: int

    def holds(self, share: Share) -> int:
        """How many replicas fit here."""
        by_cpus = self.cpus // share.cpus
        return min(by_cpus, self.gpus // share.gpus) if share.gpus else by_cpus

    def divisor(self, share: Share, real_cpus: int) -> int:
        """The part of the machine that a replica may use. Ray only counts, and may have been given part of it."""
        if share.gpus:
            return self.gpus // share.gpus
        return max(self.holds(share), real_cpus // (share.cpus + 1) + 1)


def choose_share(request: Request, hosts: Sequence[Host]) -> Share:
    """Refuses a cluster that is too small, unless it has been given time to grow."""

    def room(share: Share) -> int:
        return sum(host.holds(share) for host in hosts)

    on_gpu = request.device == "cuda" or (request.device == "auto" and any(host.gpus for host in hosts))
    share = Share(request.cpus or request.shards, request.shards * on_gpu)
    if not on_gpu and not request.cpus:
        larger = (Share(cpus, 0) for cpus in range(max((host.cpus for host in hosts), default=0), share.cpus, -1))
        share = next((one for one in larger if room(one) >= request.replicas), share)
    if room(share) < request.replicas and not request.wait:
        have = some([f"{host.address} has {str(Share(host.cpus, host.gpus)) or 'nothing'}" for host in hosts])
        raise Failure(
            f"The Ray cluster is too small for {request.replicas} replica{'s' * (request.replicas > 1)}",
            f"each needs {share} on one host, so there is room for {room(share)}: {have}",
            "Add hosts, or lower --num-replicas, --num-shard or --ray-cpus. If it grows on demand, pass --ray-wait",
        )
    return share
