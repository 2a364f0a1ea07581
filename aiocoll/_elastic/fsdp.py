"""What a job must know of torch's FSDP2, which only its private attributes say."""

import sys
from collections.abc import Iterable
from typing import Any

from .contents import is_module


def fsdp_groups(modules: Iterable[Any]) -> list[tuple[Any, Any]]:
    """Return each module in these that `fully_shard` was called on, with each of FSDP2's groups of its parameters."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    found = []
    for module in (each for root in modules if is_module(root) for each in root.modules() if isinstance(each, kind)):
        state = module._get_fsdp_state()
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        found += [(module, group) for group in groups if group is not None]
    return found


def data_split(modules: Iterable[Any]) -> tuple[int, int]:
    """Return which part of its replica's data this rank takes, and of how many. Only FSDP2's ranks take different."""
    meshes = [group.mesh_info.mesh for _, group in fsdp_groups(modules)]
    if not meshes:
        return 0, 1
    mesh, part = max(meshes, key=lambda mesh: int(mesh.size())), 0
    for length, index in zip(mesh.shape, mesh.get_coordinate(), strict=True):
        part = part * length + index
    return part, mesh.size()


def check_reduced(groups: Iterable[Any]) -> None:
    """Refuse gradients that FSDP2 still holds whole at a step's end, where they can be neither undone nor passed on."""
    for each in (each for group in groups for each in group.fsdp_params):
        whole = getattr(each, "_unsharded_param", None)
        if each.unsharded_accumulated_grad is not None or (whole is not None and whole.grad is not None):
            raise RuntimeError(
                "FSDP2 has not reduced this step's gradients. Use set_requires_gradient_sync(False) only within a "
                "step, and not for its last backward()."
            )
