"""Under `aiocoll run` our store holds MASTER_PORT, so torch's goes on a free port, which ours passes on."""

import functools
import importlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed

from .._api.embedded import broadcast_port, launchers_port
from .._net.addresses import LOOPBACK
from .._net.sockets import listen

dist: Any = torch.distributed  # which has next to nothing in a build without it


@functools.cache
def share_port() -> None:
    """Take over torch's `env://` in a rank of `aiocoll run`, where `import torch` calls this."""
    if not (ours := launchers_port()) or not dist.is_available():
        return
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    usual = handlers["env"]

    def meet(url: str, timeout: timedelta = dist.default_pg_timeout, **options: Any) -> Iterator[Any]:
        given = dict(parse_qsl(urlparse(url).query))
        place = [given.get(name) or os.environ.get(name.upper(), "") for name in ("rank", "world_size")]
        # The program or an inner launcher may have chosen another port. torch names a variable that is missing.
        if os.environ.get("MASTER_PORT") != str(ours) or not all(place):
            yield from usual(url, timeout=timeout, **options)
            return
        rank, size = map(int, place)
        yield _open_store(ours, rank, size, timeout), rank, size

    handlers["env"] = meet


def _open_store(our_port: int, rank: int, size: int, timeout: timedelta) -> Any:
    store = None
    if rank == 0:
        sock = listen(LOOPBACK, 0)  # left to itself, torch listens on every interface
        port = sock.getsockname()[1]
        store = dist.TCPStore(LOOPBACK, port, size, True, timeout, False, master_listen_fd=sock.detach())
    port = broadcast_port(our_port, rank, size, None if store is None else store.port, timeout)
    return dist.TCPStore(LOOPBACK, port, size, False, timeout) if store is None else store
