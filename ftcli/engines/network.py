"""The network interface that gloo is to use between machines.

Left to itself, gloo takes the address that the machine's own name resolves to. That is often a loopback address, or
one on a network that the other machines are not on.
"""

import ipaddress
import socket

import psutil
import torch.distributed as dist


def shared_interface(store: dist.Store, rank: int, size: int, first_host: str) -> str | None:
    """The interface that leads to the first machine. None if all the ranks are on one. Every rank must call it.

    The first machine's name may be a loopback address there, so the other machines say where they found it.
    """
    store.set(f"first_address/{rank}", _resolved(first_host))
    seen = store.multi_get([f"first_address/{other}" for other in range(size)])
    addresses = [address.decode() for address in seen]
    if not (outside := [address for address in addresses if not ipaddress.ip_address(address).is_loopback]):
        return None
    own = _address_towards(addresses[rank] if addresses[rank] in outside else outside[0])
    return next((name for name, held in psutil.net_if_addrs().items() if own in (one.address for one in held)), None)


def _resolved(host: str) -> str:
    return str(socket.getaddrinfo(host, None)[0][4][0])


def _address_towards(address: str) -> str:
    """This machine's address on the route to another. Connecting a datagram socket sends nothing."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))
        return str(probe.getsockname()[0])
