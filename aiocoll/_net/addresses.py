"""Host names and IP addresses: reading them, resolving them, and choosing which to bind."""

import contextlib
import fcntl
import ipaddress
import re
import socket
import struct
from pathlib import Path

from .._base.threads import in_daemon_thread
from .._base.values import parse_integer

LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915


def clean_host(host: str) -> str:
    """Strip spaces and brackets from a host as users write it, and put a name in lower case."""
    if not isinstance(host, str):
        raise TypeError(f"a host must be a string, not {type(host).__name__}")
    host = host.strip().removeprefix("[").removesuffix("]")
    return host if _parse(host) else host.lower()


def show(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(text: str, name: str) -> tuple[str, int]:
    """The host and the port of `host:port`, perhaps with `tcp://` before it."""
    rest = re.sub(r"(?i)^tcp://", "", text.strip()).removesuffix("/")
    host, _, port = rest.rpartition(":")
    if not clean_host(host) or "]" in port or "/" in host:
        raise ValueError(f"{name} needs a host and a port, as in tcp://host:29500; got {text!r}")
    if ":" in host and not (host.startswith("[") and host.endswith("]")):
        raise ValueError(f"an IPv6 address needs brackets: write tcp://[{clean_host(host)}]:{port}")
    return clean_host(host), parse_integer(port, f"the port in {name}", 1, 65535)


def _parse(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_host(host: str) -> bool:
    """Whether it could be the name or address of one machine."""
    if address := _parse(host):
        return not (address.is_unspecified or address.is_multicast)
    return bool(re.fullmatch(r"(?![\d.]+$)\w[\w.-]{0,252}", host))


def is_loopback(host: str) -> bool:
    address = _parse(host)
    return address is not None and address.is_loopback


def host_of(name: tuple[str, int] | tuple[str, int, int, int]) -> str:
    """The IP address in a socket's name: IPv4 as such on a dual-stack socket, and link-local with its interface."""
    host = str(_parse(name[0]))
    return f"{host}%{socket.if_indextoname(name[3])}" if len(name) == 4 and name[3] and "%" not in host else host


def stays_on_machine(sock: socket.socket) -> bool:
    """Whether a TCP connection leads to loopback, or to the very address that it comes from."""
    remote = host_of(sock.getpeername())
    return is_loopback(remote) or remote == host_of(sock.getsockname())


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def socket_name(address: str, port: int) -> tuple[str, int] | tuple[str, int, int, int]:
    """What `bind` and `connect` take. A plain pair would lose the interface of a link-local address."""
    address, _, scope = address.partition("%")
    return (
        (address, port, 0, int(scope) if scope.isdigit() else socket.if_nametoindex(scope))
        if scope
        else (address, port)
    )


async def resolve(host: str) -> list[str]:
    """The IP addresses of `host`; this machine's own name always has one. Cancelling abandons the look-up."""
    if _parse(host):
        return [host]
    if host == "localhost":
        return [LOOPBACK, "::1"]
    try:
        found = await in_daemon_thread(lambda: socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        if host.partition(".")[0] == socket.gethostname().lower().partition(".")[0]:
            return [LOOPBACK]
        raise OSError(f"the name {host!r} does not resolve: {error}") from None
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


async def bind_address(host: str, *, one_host: bool = False) -> str | None:
    """Where to listen so as to be reached as `host`; None for all interfaces. With `one_host`, only this machine will.

    Raises `OSError` if `host` is not this machine. Cancelling abandons the look-up.
    """
    addresses = await resolve(host)
    if host != "localhost" and not _parse(host) and any(map(is_loopback, addresses)):
        if not one_host:
            return None  # other machines know this name by an address that we cannot tell
        addresses = list(filter(is_loopback, addresses))
    for address in filter(_is_ours, addresses):
        return address
    raise OSError(f"{host} is not an address of this machine")


def _is_ours(address: str) -> bool:
    with contextlib.suppress(OSError), socket.socket(family_of(address)) as probe:
        probe.bind(socket_name(address, 0))
        return True
    return False


def interface_address(interface: str) -> str:
    """The address that AIOCOLL_INTERFACE names: an IP address, or an interface's IPv4 or else global IPv6 one."""
    if _parse(literal := clean_host(interface)):
        if not _is_ours(literal):
            raise ValueError(
                f"AIOCOLL_INTERFACE={literal} is not an address of this machine. If peers reach it by that address, as "
                "behind NAT, give it as advertise= or in AIOCOLL_ADVERTISE instead."
            )
        return literal
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))[20:24])
    with contextlib.suppress(OSError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            digits, _, _, scope, _, name = line.split()
            if name == interface and scope == "00":
                return str(ipaddress.IPv6Address(int(digits, 16)))
    names = ", ".join(name for _, name in socket.if_nameindex())
    raise ValueError(f"AIOCOLL_INTERFACE={interface!r} is neither an IP address nor an interface with one ({names})")
