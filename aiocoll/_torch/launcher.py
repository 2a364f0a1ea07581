"""Under `aiocoll run`, gives torch's `env://` what torchrun's agent does: a store that outlives a process group.

Left to itself torch would end its store with each group, just as the quickest rank connects to it for the next.
"""

import contextlib
import functools
import importlib
import os
import secrets
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed

from .._api.embedded import gather_at_launcher
from .._base.launch import Launch, current_launch
from .._net.addresses import LOOPBACK
from .._net.sockets import listen

dist: Any = torch.distributed  # which has next to nothing in a build without it


@functools.cache
def keep_store() -> None:
    """Take over torch's `env://` in a rank of `aiocoll run`, where `import torch` calls this."""
    if not (launch := current_launch()) or not dist.is_available():
        return
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    usual = handlers["env"]

    def meet(url: str, timeout: timedelta = dist.default_pg_timeout, **options: Any) -> Iterator[Any]:
        given = dict(parse_qsl(urlparse(url).query))
        place = [given.get(name) or os.environ.get(name.upper(), "") for name in ("rank", "world_size")]
        host = os.environ.get("MASTER_ADDR")
        # The program or an inner launcher may have chosen another port. torch names a variable that is missing.
        if os.environ.get("MASTER_PORT") != str(launch.master_port) or not (host and all(place)):
            yield from usual(url, timeout=timeout, **options)
            return
        rank, size = map(int, place)
        if rank == 0:
            _serve(launch)
        prefix = gather_at_launcher(launch, rank, size, secrets.token_hex(8), timeout)[0]
        yield dist.PrefixStore(prefix, dist.TCPStore(host, launch.master_port, size, False, timeout)), rank, size

    handlers["env"] = meet


@functools.cache
def _serve(launch: Launch) -> Any:
    """Open torch's store: for one machine only on loopback, where torch would listen on every interface."""
    with contextlib.suppress(OSError):  # the program has a store there already
        descriptor = listen(LOOPBACK if launch.nodes == 1 else None, launch.master_port).detach()
        options = {"wait_for_workers": False, "multi_tenant": True, "master_listen_fd": descriptor}
        return dist.TCPStore(LOOPBACK, launch.master_port, None, True, **options)
    return dist.TCPStore(LOOPBACK, launch.master_port, None, False)
