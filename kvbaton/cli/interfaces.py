"""This machine's network interfaces, and the address at which an engine's peers find it."""

import ipaddress
import os
import socket

import psutil

from kvbaton.cli.addresses import reserve
from kvbaton.errors import KvbatonError

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def peer_address(host: str, interface: str | None) -> str:
    """For the hand-over and collectives of an engine whose server listens on the IP address `host`."""
    if interface:
        return _address_on(interface, ipaddress.ip_address(host))
    for text in (host, os.environ.get("VLLM_HOST_IP", "")):
        try:
            address = ipaddress.ip_address(text)
        except ValueError:
            continue
        if not address.is_unspecified:
            reserve(text, 0).close()  # the control sockets will bind it
            return text
    raise KvbatonError(
        f"peers cannot dial {host}: give --host this machine's own IP address, or name its --interface, "
        "or set VLLM_HOST_IP to it"
    )


def interface_of(address: str) -> str:
    wanted = ipaddress.ip_address(address)
    holders = (name for name, addresses in _interfaces().items() if wanted in addresses)
    # All of 127.0.0.0/8 is local, though only one address of it is listed.
    return next(holders, "lo" if wanted.is_loopback else "")


def _address_on(interface: str, host: _Address) -> str:
    interfaces = _interfaces()
    if interface not in interfaces:
        raise KvbatonError(
            f"there is no interface {interface!r} here: set network.interface (--interface) to one of "
            f"{', '.join(interfaces)}"
        )
    # An IPv6 link-local address means nothing to a peer without the name of that peer's own interface.
    usable = [each for each in interfaces[interface] if each.version == 4 or not each.is_link_local]
    if not usable:
        raise KvbatonError(f"interface {interface} has no IP address: give it one, or name another")
    return str(min(usable, key=lambda each: (each != host, each.version != host.version)))


def _interfaces() -> dict[str, list[_Address]]:
    return {
        name: [
            ipaddress.ip_address(each.address.partition("%")[0])
            for each in addresses
            if each.family in (socket.AF_INET, socket.AF_INET6)
        ]
        for name, addresses in psutil.net_if_addrs().items()
    }
