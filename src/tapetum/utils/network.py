"""Addresses for processes that talk to each other on one machine."""

import ipaddress
import socket
import sys
from collections.abc import Iterable
from urllib.parse import urlsplit

LOOPBACK = "127.0.0.1"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def all_on_loopback(urls: Iterable[str]) -> bool:
    return all(is_loopback(urlsplit(url).hostname or "") for url in urls)


def free_port(host: str) -> int:
    with socket.create_server((host, 0)) as listener:
        return listener.getsockname()[1]


def local_only() -> dict[str, str]:
    """Environment variables that keep gloo and NCCL off the network."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
