"""How peers reach a rank through a firewall or NAT: the ports that it may listen on, and the name that it gives."""

import errno
import operator
import re
import socket
from typing import NamedTuple, TypeAlias

from .._base.values import env
from .addresses import clean_host, interface_address, is_host
from .sockets import listen

Ports: TypeAlias = range | str | int

ADVICE = (
    "A firewall must let that port in: ports= (AIOCOLL_PORTS) sets where a rank listens. If the address is wrong, set "
    "AIOCOLL_INTERFACE there, or behind NAT advertise= (AIOCOLL_ADVERTISE)."
)
_RANGE = re.compile(r"(\d{1,9})(?:\s*(?:[-:\N{EN DASH}]|\.\.)\s*(\d{1,9}))?", re.ASCII)


class Reach(NamedTuple):
    ports: range | None = None
    advertise: str | None = None

    def listen(self, host: str | None) -> socket.socket:
        """Listen on the first of the ports that is free. `host` None means all interfaces."""
        if self.ports is None:
            return listen(host, 0)
        shown = f"ports= (AIOCOLL_PORTS) is {self.ports[0]}-{self.ports[-1]}"
        for port in self.ports:
            try:
                return listen(host, port)
            except OSError as error:
                if error.errno == errno.EACCES:
                    raise OSError(error.errno, f"{shown}, and this user may not listen on {port}") from None
                if error.errno != errno.EADDRINUSE:
                    raise
        raise OSError(
            errno.EADDRINUSE,
            f"{shown}, and all of those are in use on {socket.gethostname()}. Allow one port for each rank on a host, "
            "and one more for a store.",
        )


ANYWHERE = Reach()


def chosen_interface() -> str | None:
    """The address that AIOCOLL_INTERFACE names, if it is set."""
    interface = env("AIOCOLL_INTERFACE")
    return interface_address(interface) if interface else None


def find_reach(ports: Ports | None = None, advertise: str | None = None) -> Reach:
    """Read how this rank is reached from the arguments, and the environment for those left out."""
    return Reach(_ports(*_setting(ports, "ports")), _host(*_setting(advertise, "advertise")))


def _setting(value: object, name: str) -> tuple[object, str]:
    if value is not None:
        return value, name
    variable = f"AIOCOLL_{name.upper()}"
    return env(variable) or None, variable


def _ports(value: object, name: str) -> range | None:
    if value is None:
        return None
    wanted = f'{name} must be a range of ports, such as "29600-29700", or a single one'
    if isinstance(value, str):
        if not (match := _RANGE.fullmatch(value.strip())):
            raise ValueError(f"{wanted}; got {value!r}")
        ports = range(int(match[1]), int(match[2] or match[1]) + 1)
    elif isinstance(value, range):
        ports = value
    elif hasattr(value, "__index__") and not isinstance(value, bool):
        ports = range(port := operator.index(value), port + 1)
    else:
        raise TypeError(f"{wanted}, not {type(value).__name__}")
    if not ports or not all(1 <= end <= 65535 for end in (ports[0], ports[-1])):
        raise ValueError(f"{name} must hold at least one port, lowest first and from 1 to 65535; got {value!r}")
    return ports


def _host(value: object, name: str) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a host's name or address as a string, not {type(value).__name__}")
    if not is_host(host := clean_host(value)):
        raise ValueError(
            f"{name} must be the name or address by which peers reach this rank, with no port: forward the same port "
            f"numbers, and choose them with ports=. Got {value!r}"
        )
    return host
