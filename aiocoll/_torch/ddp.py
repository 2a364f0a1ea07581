"""Has torch's `DistributedDataParallel` follow an elastic job.

DDP takes its group to be fixed. It regroups its buckets after the first step, counts every rank alike, and is stuck
after a failure. So each new group gets a new reducer, and hooks weight the gradients.
"""

import functools
import weakref
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .._api.detached import DetachedCalls
from .._api.group import Group
from .._elastic.attempts import Attempts
from .._elastic.buffers import BufferSharer
from .._elastic.followers import Follower
from .._elastic.fsdp import check_reduced, fsdp_groups
from .empty_batches import empty_forward, run_model, tensors_in
from .idle_ranks import IdleRanks
from .weights import ShareHooks

_AUTOGRAD = torch.autograd.Variable._execution_engine


class DdpFollower(Follower):
    """Finds each DDP that is made on the job's process group, and keeps it in step with the job."""

    def __init__(self, job: Attempts, process_group: Any) -> None:
        self._job, self._process_group = job, process_group
        self._made: list[weakref.ref[Any]] = []
        self._checked = 0  # of those
        self._share_hooks, self._is_uneven = ShareHooks(job), False
        self._fsdp: list[tuple[Any, Any]] = []
        self._unsynced: set[int] = set()  # those whose gradients `no_sync` has kept on this rank
        self._has_stood_in = False  # for a program that had no rows, and skipped a pass
        self._awaiting_backward: set[int] = set()  # the ids of those whose latest forward pass has had none
        self._averaged: set[int] = set()  # and of those where that has synced and ended
        self._has_run_rows = False  # in a forward pass since the last backward pass
        self._lacks_rows = False  # in every forward pass that the next backward pass is for
        for ddp in (each for each in job.modules() if isinstance(each, DistributedDataParallel)):
            self._refuse_if_in_state(ddp)
        self._registration = torch.nn.modules.module.register_module_module_registration_hook(self._on_submodule)

    def _ddps(self) -> list[Any]:
        return [ddp for each in self._made if (ddp := each()) is not None and hasattr(ddp, "reducer")]

    def _on_submodule(self, ddp: Any, name: str, module: Any) -> None:
        if not isinstance(ddp, DistributedDataParallel) or name != "module":
            return
        if ddp.process_group is not self._process_group:
            return self._refuse_if_in_state(module)
        self._made.append(weakref.ref(ddp))
        # The job shares buffers itself, whereas DDP does so only where the last forward pass was for training.
        hooks = _Hooks(self)
        vars(ddp)["will_sync_module_buffers"] = hooks.syncs_buffers
        ddp.register_forward_pre_hook(hooks.before_forward, with_kwargs=True)
        ddp.register_forward_hook(hooks.after_forward, always_call=True)

    def _refuse_if_in_state(self, model: Any) -> None:
        kept = set(map(id, self._job.tensors_kept_equal()))
        if not self._job.is_sharded and not kept.isdisjoint(map(id, model.parameters())):
            raise ValueError(
                "this DDP is on a process group that does not follow the job. Remove init_process_group(), and make "
                "DDP after aiocoll.torch.process_group(job)."
            )

    async def attach(self, group: Group) -> None:
        self._group, self._buffers = group, BufferSharer(group)
        self._calls = DetachedCalls(group._internal.dispatcher)
        self._idle_ranks = IdleRanks(group, self._calls)
        self._share_hooks.remove()
        for ddp in self._ddps():
            if ddp._lazy_init_ran:
                _renew_reducer(ddp)
            for _, state in ddp._comm_hooks:
                if hasattr(state, "start_powerSGD_iter"):
                    _restart_power_sgd(state, await group.all_reduce(state.iter, "max"), self._job.copy.step)
        await self._share_other_buffers()
        # A program may average FSDP2's gradients between replicas by its own hook.
        self._fsdp = [each for each in fsdp_groups(self._job.modules()) if each[1]._all_reduce_hook]

    async def before_step(self, number: int) -> None:
        self._is_uneven = self._has_run_rows = self._lacks_rows = False
        for each in self._unsynced, self._awaiting_backward, self._averaged:
            each.clear()
        for module, group in self._fsdp:
            self._share_hooks.add_fsdp(module, group, lambda _: None)
        if self._checked < len(self._made):
            self._checked, kept = len(self._made), set(map(id, self._job.tensors_kept_equal()))
            if any(id(each) not in kept for ddp in self._ddps() for each in ddp.parameters()):
                raise ValueError('the model in DDP must be in the job\'s state, as in elastic({"model": model, ...})')

    def on_share(self) -> None:
        shares = self._job.shares
        self._averaged.clear()
        if self._ddps() and not self._job.is_sharded:
            self._idle_ranks.add(shares.idle_ranks, bool(self._unsynced))
        if shares.weight != 1 or shares.tally.batches > 1:  # the hooks also refuse a share that is ambiguous
            self._hook_parameters()

    def _hook_parameters(self) -> None:
        self._is_uneven = True
        for ddp in self._ddps():
            needs_weight = functools.partial(self._before_gradient, id(ddp))
            self._share_hooks.add_parameters(ddp.parameters(), needs_weight, lambda: self._lacks_rows)

    def before_forward(self, ddp: Any, args: Any, kwargs: Any) -> None:
        if not self._job.is_in_step:
            return
        shares = self._job.shares
        are_empty = [not each.numel() for each in tensors_in((args, kwargs)) if each.ndim]
        if torch.is_grad_enabled():
            self._has_run_rows |= not any(are_empty[:1])
            self._lacks_rows = not self._has_run_rows
            if self._lacks_rows:
                self._hook_parameters()
            self._awaiting_backward.add(id(ddp))
            self._averaged.discard(id(ddp))
            self._note_sync(self._ddps().index(ddp), ddp.require_backward_grad_sync)
        # A rank with rows may have none for a part of its share. An empty input beside others is then just data.
        if any(are_empty) and (all(are_empty) or not shares.weight) and not shares.is_void:
            vars(ddp)["_run_ddp_forward"] = functools.partial(run_model, ddp, self._group)

    def after_forward(self, ddp: Any, output: Any) -> None:
        vars(ddp).pop("_run_ddp_forward", None)
        ddp_id, may_average = id(ddp), self._is_uneven and ddp.require_backward_grad_sync

        def on_backward(_: object) -> None:
            self._has_run_rows = False
            if may_average:
                _AUTOGRAD.queue_callback(functools.partial(self._after_backward, ddp_id))

        for each in tensors_in(output):  # not on a parameter, whose hook may run in a checkpoint's inner pass
            if each.grad_fn is not None:
                each.grad_fn.register_prehook(on_backward)

    def _note_sync(self, index: int, syncs: bool) -> None:
        (self._unsynced.discard if syncs else self._unsynced.add)(index)
        self._idle_ranks.before_forward(syncs)

    def _before_gradient(self, ddp_id: int) -> bool:
        """Return whether to weight it. One that follows the average, as a penalty's may, is each rank's whole."""
        is_first = ddp_id in self._awaiting_backward
        self._awaiting_backward.discard(ddp_id)
        self._idle_ranks.before_gradient(self._ddps(), begins_sync=is_first and not self._unsynced)
        return ddp_id not in self._averaged

    def _after_backward(self, ddp_id: int) -> None:
        if ddp_id not in self._awaiting_backward:  # or it was only for the gradient of an input
            self._averaged.add(ddp_id)

    async def before_vote(self) -> None:
        if self._fsdp:
            self._share_hooks.refuse_skipping()
        check_reduced(group for _, group in self._fsdp)
        ddps = self._ddps()
        self._idle_ranks.after_block()
        if len(ddps) > 1 or not self._idle_ranks.include_this_rank:  # or it follows rank 0 in this
            for index in sorted(self._unsynced):  # or a rank that died would take its part of the sum with it
                empty_forward(ddps[index]).backward()
        self._has_stood_in = await self._idle_ranks.finish(ddps)
        await self._share_other_buffers()

    async def _share_other_buffers(self) -> None:
        """Share those that no `state_dict()` holds, which the job leaves alone."""
        if buffers := {
            f"{index}.{name}.{each}": getattr(module, each)
            for index, ddp in enumerate(self._ddps())
            for name, module in (ddp.module.named_modules() if ddp.modules_buffers and ddp.broadcast_buffers else ())
            for each in sorted(module._non_persistent_buffers_set)
            if getattr(module, each) is not None
        }:
            await self._buffers.share(buffers)

    async def end_step(self, committed: bool) -> bool:
        if not self._is_uneven and not self._fsdp:
            self._share_hooks.remove()
        self._idle_ranks = IdleRanks(self._group, self._calls)
        has_stood_in, self._has_stood_in = self._has_stood_in, False
        return has_stood_in

    def close(self) -> None:
        self._registration.remove()
        self._share_hooks.remove()


class _Hooks:
    """A DDP's way to its follower. A copy of the DDP, as for an average of weights, has none."""

    def __init__(self, follower: DdpFollower | None = None) -> None:
        self._follower = follower

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hooks, ()

    def syncs_buffers(self) -> bool:
        return False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_forward(self, ddp: Any, args: Any, kwargs: Any) -> None:
        if self._follower:
            self._follower.before_forward(ddp, args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after_forward(self, ddp: Any, args: Any, output: Any) -> None:
        if self._follower:
            self._follower.after_forward(ddp, output)


def _renew_reducer(ddp: Any) -> None:
    """Give DDP the reducer that it has on a newcomer, with the buckets of a first step and no step half done."""
    built_in = ddp._get_ddp_logging_data().get("comm_hook", "").partition("BuiltinCommHookType.")[2]
    ddp.reducer._remove_autograd_hooks()
    del ddp.reducer, ddp.logger  # so that the old buckets are freed first
    parameters, expects_sparse = ddp._build_params_for_reducer()
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp._ddp_init_helper(parameters, expects_sparse, names, ddp.static_graph)
    ddp._has_rebuilt_buckets = False
    for hook, state in ddp._comm_hooks:
        dist._register_comm_hook(ddp.reducer, state, hook)  # type: ignore[attr-defined]
    if built_in:
        ddp._register_builtin_comm_hook(getattr(torch._C._distributed_c10d.BuiltinCommHookType, built_in))
    if ddp.static_graph:
        ddp.static_graph = False
        ddp._set_static_graph()


def _restart_power_sgd(state: Any, iterations: int, seed: int) -> None:
    """Drop what PowerSGD keeps for each bucket. It compresses again after two steps, once the buckets are final."""
    for memory in state.error_dict, state.p_memory_dict, state.q_memory_dict:
        memory.clear()
    state.iter, state.rng = min(iterations, max(state.start_powerSGD_iter - 2, 0)), np.random.RandomState(seed % 2**32)
