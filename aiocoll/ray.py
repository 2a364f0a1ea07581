"""aiocoll behind Ray's own interfaces. `init`, `elastic` and `pool` work under Ray without this module."""

import os
import threading

import ray.util.collective

from . import _engine
from ._base.values import Duration, seconds
from ._ray import collective, transport

__all__ = ["register"]

_registering = threading.Lock()


def register(*, timeout: Duration = 300.0, op_timeout: Duration = 600.0, peer_timeout: Duration = 30.0) -> None:
    """Make "aiocoll" a backend of `ray.util.collective` and, if torch is installed, a tensor transport.

    Ray keeps both lists in each process. So call this in the driver before any `@ray.method` names the transport, and
    in each actor's constructor. Calling it again is harmless. The arguments are those of `aiocoll.init`, for the
    collective groups that this process makes from now on.
    """
    limits = {"timeout": timeout, "op_timeout": op_timeout, "peer_timeout": peer_timeout}
    options = {name: seconds(value, name) for name, value in limits.items()}
    with _registering:
        collective.CollectiveGroup.init_options.update(options)
        if not ray.util.collective.is_backend_available(collective.NAME):
            ray.util.collective.register_collective_backend(collective.NAME, collective.CollectiveGroup)
            _engine.skip_frames_under(os.path.dirname(ray.util.collective.__file__) + os.sep)
        transport.register()
