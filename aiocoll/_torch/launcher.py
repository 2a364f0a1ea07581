"""Under `aiocoll run` our store holds MASTER_PORT, so torch's goes on a free port, which ours passes on."""

import importlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlparse

from torch._C._distributed_c10d import Store, TCPStore
from torch.distributed.constants import default_pg_timeout

from .._api.embedded import broadcast_port
from .._net.addresses import LOOPBACK
from .._net.sockets import listen


def share_port() -> None:
    """Take over torch's `env://` in a rank of `aiocoll run`. Elsewhere this changes nothing."""
    if not (ours := os.environ.get("AIOCOLL_RUN_PORT")):
        return
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    usual = handlers["env"]

    def meet(url: str, timeout: timedelta = default_pg_timeout, **options: Any) -> Iterator[Any]:
        if os.environ.get("MASTER_PORT") != ours:  # the program, or an inner launcher, has chosen another
            yield from usual(url, timeout=timeout, **options)
            return
        given = dict(parse_qsl(urlparse(url).query))
        rank, size = (int(given.get(name) or os.environ[name.upper()]) for name in ("rank", "world_size"))
        yield _open_store(int(ours), rank, size, timeout), rank, size

    handlers["env"] = meet


def _open_store(our_port: int, rank: int, size: int, timeout: timedelta) -> Store:
    store = None
    if rank == 0:
        sock = listen(LOOPBACK, 0)  # left to itself, torch listens on every interface
        port = sock.getsockname()[1]
        store = TCPStore(LOOPBACK, port, size, True, timeout, False, master_listen_fd=sock.detach())
    port = broadcast_port(our_port, rank, size, None if store is None else store.port, timeout)
    return TCPStore(LOOPBACK, port, size, False, timeout) if store is None else store
