"""What the launcher asks of a relay, as `launcher/src/executor.rs` writes it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ClusterRequest:
    """The launcher's flags."""

    address: str
    cpus: int | None
    wait: int | None
    replicas: int
    shards: int
    device: str
    # All of them, for the children on the host.
    options: dict[str, Any]
    # Relative paths start here, on the hosts that have it.
    working_folder: str


@dataclass(frozen=True)
class Bundle:
    """What one replica reserves."""

    cpus: int
    gpus: int

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    def __str__(self) -> str:
        counts = {"CPU": self.cpus, "GPU": self.gpus}
        return " and ".join(f"{count} {name}{'s' * (count > 1)}" for name, count in counts.items() if count)


@dataclass(frozen=True)
class Manifest:
    """What the check settles for every incarnation of every replica."""

    bundle: Bundle
    sha: str | None
    fingerprints: dict[str, str]
    # Those of --lora-adapters, each with its name, its fingerprint and a source that any host can resolve.
    adapters: list[dict[str, str]] = field(default_factory=list)
    default_adapter: dict[str, str] | None = None


@dataclass(frozen=True)
class Incarnation:
    manifest: Manifest
    router_certificate: str
    is_restart: bool
    # The addresses of those on which the shards have failed to start since they last served.
    failed_hosts: list[str]
