"""The image's health check: asks `/health` at the address on which the router really listens.

Flags, variables and the entry point can each choose that address, and Docker shows a health check none of their work.
"""

import contextlib
import http.client
import ipaddress
import sys
from pathlib import Path


def router_socket(pids: str = "[0-9]*") -> str | None:
    """The inode of the listening socket that the launcher gave to this container's router."""
    mounts = Path("/proc/self/ns/mnt").readlink()
    for process in Path("/proc").glob(pids):
        with contextlib.suppress(OSError):
            words = (process / "cmdline").read_bytes().split(b"\0")
            if b"--listener-fd" in words and (process / "ns/mnt").readlink() == mounts:
                descriptor = words[words.index(b"--listener-fd") + 1].decode()
                return (process / "fd" / descriptor).readlink().name.removeprefix("socket:[").removesuffix("]")
    return None


def address_of(inode: str | None) -> tuple[str, int] | None:
    for table in Path("/proc/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[9] == inode:
                host, port = row[1].split(":")
                # The kernel prints an address as 32-bit numbers in the machine's own byte order.
                words = (int(host[start : start + 8], 16) for start in range(0, len(host), 8))
                ip = ipaddress.ip_address(b"".join(word.to_bytes(4, sys.byteorder) for word in words))
                loopback = "127.0.0.1" if ip.version == 4 else "::1"
                return loopback if ip.is_unspecified else str(ip), int(port, 16)
    return None


def main() -> None:
    if not (address := address_of(router_socket())):
        sys.exit("The router is not running")
    connection = http.client.HTTPConnection(*address)
    connection.request("GET", "/health")
    if (response := connection.getresponse()).status != 200:
        sys.exit(response.read().decode())


if __name__ == "__main__":
    main()
