"""How torch comes by the backend: from 2.14 it calls `register` through an entry point."""

import functools
import os
import sys
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from .. import _engine
from .._api import embedded
from .._api.dynamo import hide_group_calls
from .backend import DEVICES, HAS_PYTHON_BACKENDS, NAME, Backend, orders_streams
from .errors import as_dist_error
from .launcher import keep_store
from .old_process_group import OldProcessGroup
from .process_group import ProcessGroup
from .saving import guard_saving
from .shrinking import take_over_shrinking

_WRAPPED = "works may not tell whether they have completed or succeeded, nor who sent a message"


@functools.cache
def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=DEVICES)
    _engine.skip_frames_under(os.path.dirname(torch.__file__) + os.sep)
    keep_store()
    take_over_shrinking()
    _hide_from_other_backends()
    guard_saving()
    hide_group_calls()


def _hide_from_other_backends() -> None:
    """Keep `new_group` from asking ours for a part. With `device_id=`, NCCL would take it for its own and fail."""
    c10d: Any = dist.distributed_c10d
    usual = c10d._get_split_source
    c10d._get_split_source = lambda *args: None if isinstance(source := usual(*args), Backend) else source


def backend_of(group: Any) -> Backend | None:
    for device in group._device_types:
        if HAS_PYTHON_BACKENDS or isinstance(group, OldProcessGroup):
            backend = group.get_backend(device)
            if isinstance(backend := getattr(backend, "wrapped_pg", backend), Backend):  # as in torch's debug mode
                return backend
    return None


def _create(options: Any, _: Any) -> Any:
    """Make a backend, for `init_process_group` or `new_group`. torch calls it on the members only.

    torch makes each device's backend in turn, and stops if it is given a process group. Only its variables say whether
    another backend is still to come and, before 2.14, which group holds those that it has made.
    """
    variables = sys._getframe(1).f_locals
    plain = options.process_group if HAS_PYTHON_BACKENDS else variables["pg"]
    backend = backend_of(plain) or _make_backend(options)
    if (config := variables.get("backend_config")) is None:
        warnings.warn(f"aiocoll does not know how this torch makes groups, so {_WRAPPED}.", stacklevel=1)
        return backend
    made = {device.type for device in plain._device_types}
    wanted = config.get_device_backend_map()
    if later := any(name != NAME and device not in made for device, name in wanted.items()):
        _advise_order(wanted)
    if not HAS_PYTHON_BACKENDS:
        return OldProcessGroup(plain, backend)
    return backend if later else ProcessGroup(plain, dict.fromkeys([*DEVICES, *wanted], backend))


def _advise_order(devices: dict[str, str]) -> None:
    if HAS_PYTHON_BACKENDS:
        harm = _WRAPPED
    else:
        harm = "this version of torch never makes the backends after it, so aiocoll takes their devices too"
    pairs = [f"{device}:{name}" for device, name in sorted(devices.items(), key=lambda pair: pair[1] == NAME)]
    warnings.warn(f'Name aiocoll last, as in "{",".join(pairs)}". Otherwise {harm}.', stacklevel=1)


def _make_backend(options: Any) -> Backend:
    ranks, world = options.global_ranks_in_group, dist.group.WORLD
    if ranks and (parent := backend_of(world)):
        return parent.new_group(ranks, options.timeout)
    place = _store_address(options.store), options.group_rank, ranks or range(options.group_size)
    try:
        calls = embedded.enter(options.store, *place, options.timeout.total_seconds(), orders_streams())
    except Exception as error:
        raise as_dist_error(error) from error.__cause__
    return Backend(calls, options.timeout)


def _store_address(store: Store) -> tuple[str, int] | None:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return (store.host, store.port) if isinstance(store, TCPStore) else None
