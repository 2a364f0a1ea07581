"""Jobs whose replicas are each sharded over several ranks, as `replica=` says."""

import math
import secrets
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .._store.registrations import Place, in_whole_replicas
from . import dtensors
from .contents import accessors


def find_place(replica: Any, values: list[tuple[str, Any]]) -> Place | None:
    """Check the `walk` of a state against a mesh or a process group, and agree on an id with its other ranks."""
    groups = [] if replica is None else _groups_of(replica)
    ranks = set() if replica is None else _ranks_of(replica)
    for path, tensor in _dtensors_in(values):
        if replica is None:
            raise TypeError(f"{path} holds DTensors: say which ranks share one copy of the model, with replica=mesh")
        if not ranks.issuperset(tensor.device_mesh.mesh.flatten().tolist()):
            raise ValueError(
                f"{path} is spread over {tensor.device_mesh}, which reaches beyond this replica. Shard it over the "
                "replica's own mesh only: the job does the replicating."
            )
        dtensors.register(tensor)
    if replica is None:
        return None
    torch, shard = sys.modules["torch"], 0
    for group in groups:
        shard = shard * group.size() + group.rank()
    on_cpu = any(device.type == "cpu" for device in groups[0]._device_types)
    token = torch.tensor([0 if shard else secrets.randbits(63)], device="cpu" if on_cpu else "cuda")
    for group in groups:
        torch.distributed.all_reduce(token, group=group)
    return Place(f"{int(token):x}", shard, math.prod(group.size() for group in groups))


def _groups_of(replica: Any) -> list[Any]:
    dist = sys.modules.get("torch.distributed")
    if dist and isinstance(replica, dist.DeviceMesh):
        return list(replica.get_all_groups())
    if dist and isinstance(replica, dist.ProcessGroup):
        return [replica]
    raise TypeError(f"replica must be a DeviceMesh or a process group that this rank is in, not {replica!r}")


def _ranks_of(replica: Any) -> set[int]:
    dist = sys.modules["torch.distributed"]
    is_mesh = isinstance(replica, dist.DeviceMesh)
    return set(replica.mesh.flatten().tolist() if is_mesh else dist.get_process_group_ranks(replica))


def _dtensors_in(values: list[tuple[str, Any]]) -> Iterable[tuple[str, Any]]:
    for path, value in values if "torch.distributed.tensor" in sys.modules else ():
        held = value.state_dict() if hasattr(value, "state_dict") and accessors(value) else value
        if held is not value or not isinstance(value, dict | list | tuple):
            yield from ((path, tensor) for tensor in dtensors.find(held))


class Layout(NamedTuple):
    """How the ranks of a job's whole group make up its replicas. Without `replica=`, each is one."""

    replicas: list[list[int]]  # the ranks of each whole one, by shard. The oldest comes first.
    misfits: list[int]  # whose replica lacks a rank, or is cut in another way than the oldest rank's

    @classmethod
    def of(cls, places: Sequence[Place | None]) -> "Layout":
        counts = [place.shards if place else None for place in places]
        alike = [rank for rank, count in enumerate(counts) if count == counts[0]]
        replicas: dict[object, dict[int, int]] = {}
        for rank in (fitting := in_whole_replicas(alike, places.__getitem__)):
            replica, shard, _ = places[rank] or (rank, 0, 1)
            replicas.setdefault(replica, {})[shard] = rank
        misfits = sorted(set(range(len(places))).difference(fitting))
        return cls([[ranks[shard] for shard in sorted(ranks)] for ranks in replicas.values()], misfits)

    @property
    def columns(self) -> list[list[int]]:
        """The ranks that hold each shard."""
        return [list(column) for column in zip(*self.replicas, strict=True)]
