"""The variables that `aiocoll run` gives a rank: torchrun's, and its own."""

import os
import sys

from ..._base import launch
from ..._base.launch import Launch
from ..._base.machine import usable_cores
from ..._net.addresses import show
from ..._store.registrations import Round
from .settings import Settings

# Holds an entry point by which `import torch` calls `_torch/launcher.py`. torch 2.14 loads a backend's own entry point
# only after it has made its store, and one that was installed with the package would load us in every program.
# It is an `.egg-info` because a wheel's builder drops a `.dist-info`.
_TORCH_HOOK = os.path.join(os.path.dirname(__file__), "torch_hook")
_OF_OUTER_LAUNCHERS = ("AIOCOLL_JOIN", "AIOCOLL_RESTART", "TORCHELASTIC_USE_AGENT_STORE")


def environment(
    settings: Settings, round: Round, details: Launch, local_rank: int, restarts: int, joins: bool
) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _OF_OUTER_LAUNCHERS}
    own = {
        "PYTHONPATH": os.pathsep.join(filter(None, [inherited.get("PYTHONPATH"), _TORCH_HOOK])),
        "PYTHONUNBUFFERED": 1,
        "MASTER_ADDR": round.master_host,
        "MASTER_PORT": round.master_port,
        **dict.fromkeys(["RANK", "ROLE_RANK"], round.first_rank + local_rank),
        **dict.fromkeys(["WORLD_SIZE", "ROLE_WORLD_SIZE"], round.size),
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": settings.size,
        "GROUP_RANK": round.node_rank,
        "GROUP_WORLD_SIZE": round.nodes,
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": settings.job or "none",
        "TORCHELASTIC_RESTART_COUNT": restarts,
        "TORCHELASTIC_MAX_RESTARTS": int(min(settings.max_restarts, sys.maxsize)),
        "AIOCOLL_STORE": show(details.store_host, details.store_port),
        launch.VARIABLE: details.encode(),
    }
    optional = {"AIOCOLL_JOB": settings.job, "AIOCOLL_RESTART": restarts, "AIOCOLL_JOIN": int(joins)}
    own |= {name: value for name, value in optional.items() if value}
    threads = str(max(1, int(usable_cores() / settings.size)))
    # NCCL reads its variable once, so `_nccl/environment.py` comes too late where torch makes a communicator first.
    defaults = {"OMP_NUM_THREADS": threads, "NCCL_RUNTIME_CONNECT": "0"}
    return {**defaults, **inherited, **{name: str(value) for name, value in own.items()}}
