"""Mends what torch's `shrink_group` does once the backend has shrunk."""

from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from .backend import DEVICES, HAS_PYTHON_BACKENDS, Backend
from .old_process_group import OldProcessGroup
from .process_group import ProcessGroup, bare_group


def take_over_shrinking() -> None:
    _give_our_process_group()
    _mend_rank_maps()


def _give_our_process_group() -> None:
    """Have `shrink_group` give our process group. torch would put any backend in its own, and call that Gloo."""
    c10d: Any = dist.distributed_c10d
    usual = c10d._create_shrunk_process_group

    def create(backend: Any, ranks: list[int], metadata: dict[str, Any], is_default: bool) -> Any:
        if not isinstance(backend, Backend):
            return usual(backend, ranks, metadata, is_default)
        # torch's name is a hash of the ranks, which two groups may share.
        metadata["new_group_name"] = f"{metadata['original_group_name']}-shrunk-to-{backend.place[1]}"
        # Without `clone()`, which would connect to a store that may have died with rank 0.
        store = PrefixStore(f"{metadata['new_group_name']}/", metadata["store"])
        plain = bare_group(store, *backend.place, metadata["bound_device_id"])
        group = (
            ProcessGroup(plain, dict.fromkeys(DEVICES, backend))
            if HAS_PYTHON_BACKENDS
            else OldProcessGroup(plain, backend)
        )
        group._set_group_name(metadata["new_group_name"])
        group._set_group_desc(f"{metadata['original_group_name']}:shrunk")
        return group

    c10d._create_shrunk_process_group = create


def _mend_rank_maps() -> None:
    """Have the new group know its global ranks, or `src=` and `dst=` would name the wrong ones.

    torch takes the excluded ranks, which are the group's, for global ones. And it keeps a default group's old numbers.
    """
    c10d: Any = dist.distributed_c10d
    usual = c10d._finalize_shrunk_group

    def finalize(info: dict[str, Any], excluded: set[int], backend: Any, *more: Any) -> Any:
        before = dist.get_process_group_ranks(info["process_group"])
        group = usual(info, excluded, backend, *more)
        if isinstance(backend, Backend):
            kept = [global_rank for rank, global_rank in enumerate(before) if rank not in excluded]
            global_ranks = range(len(kept)) if info["is_default_group"] else kept
            c10d._world.pg_group_ranks[group] = {global_rank: rank for rank, global_rank in enumerate(global_ranks)}
        return group

    c10d._finalize_shrunk_group = finalize
