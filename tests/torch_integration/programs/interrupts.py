"""Ctrl-C at any bytecode of a blocking call, torch's own included, on three ranks of `aiocoll run`.

Rank 0 is interrupted. The others do what it tells them over Gloo.
"""

import contextlib
import os
import sys
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from checks import run_checks

import aiocoll.torch

sys.path.append(str(Path(__file__).parents[2]))
from interrupting import PACKAGE, at_every_point

dist.init_process_group("aiocoll", timeout=timedelta(seconds=60))
ORDERS, rank = dist.new_group([0, 1], backend="gloo"), dist.get_rank()
FILES = f"{PACKAGE}/_torch", f"{PACKAGE}/_api", f"{PACKAGE}/_model/pins", dist.distributed_c10d.__file__
STOP, CALL, RENEW = range(3)
UNTOUCHED = -1.0


class Pair:
    """A group of ranks 0 and 1, or else the world, in which rank 1 does `its_part` whenever it is told to."""

    def __init__(self, its_part, in_world=False):
        self._its_part, self._called = its_part, False
        self.group = dist.group.WORLD if in_world else self._new_group()

    @staticmethod
    def _new_group():
        return dist.new_group([0, 1], use_local_synchronization=True) if rank < 2 else None

    def lead(self, trial, seed):
        if rank == 0:
            try:
                at_every_point(trial, seed, FILES)
            finally:
                dist.send(torch.tensor(STOP), 1, ORDERS)
        while rank == 1 and dist.recv(order := torch.tensor(0), 0, ORDERS) == 0 and order != STOP:
            if order == RENEW:
                self._renew()
            else:
                with contextlib.suppress(aiocoll.AbortedError):
                    self._its_part(self.group)
                dist.send(order, 0, ORDERS)

    def _renew(self):
        dist.destroy_process_group(self.group)
        self.group = self._new_group()

    def cue(self):
        if not self._called:
            self._called = True
            dist.send(torch.tensor(CALL), 1, ORDERS)

    def see_through(self):
        self.cue()
        dist.recv(torch.tensor(0), 1, ORDERS)
        self._called = False

    def renew(self):
        dist.send(torch.tensor(RENEW), 1, ORDERS)
        self._renew()

    def count(self, name):
        return aiocoll.torch.stats(self.group)[f"calls_{name}"]


def collective(call, seed):
    pair = Pair(lambda group: call(group, [torch.ones(2), torch.ones(2)]))

    def trial(interrupter):
        tensors, started = [torch.ones(2), torch.ones(2)], pair.count("started")
        with interrupter.armed(wait=pair.cue):
            call(pair.group, tensors)
        assert not pair.count("pending")
        for x in tensors:
            x[:] = UNTOUCHED
        if pair.count("started") > started:
            pair.see_through()
        assert all((x == UNTOUCHED).all() for x in tensors)
        if pair.count("failed"):
            pair.renew()

    pair.lead(trial, seed)


def check_all_reduce():
    collective(lambda group, tensors: dist.all_reduce(tensors[0], group=group), 0)


def check_all_gather_into_a_list():
    collective(lambda group, tensors: dist.all_gather(tensors, torch.ones(2), group), 1)


def receive(src, seed):
    pair = Pair(lambda group: [dist.send(torch.full((2,), number), 0, group) for number in (1.0, 2.0)], in_world=True)

    def trial(interrupter):
        x, y = torch.zeros(2), torch.zeros(2)
        with interrupter.armed(wait=pair.cue):
            dist.recv(x, src)
        assert not pair.count("pending")
        held = x.tolist()
        x[:] = UNTOUCHED
        pair.see_through()
        assert dist.recv(y, src) == 1
        if y.tolist() == [1, 1]:
            assert interrupter.fired and dist.recv(y, src) == 1
        else:  # the call had ended before the interrupt, which is as if that had come on the next line
            assert held == [1, 1]
        assert y.tolist() == [2, 2] and (x == UNTOUCHED).all()

    pair.lead(trial, seed)
    dist.barrier()


def check_recv():
    receive(1, 2)


def check_recv_from_any_rank():
    receive(None, 3)


def check_a_second_wait_is_prompt():
    pair = Pair(lambda group: dist.all_reduce(torch.ones(2), group=group))

    def trial(interrupter):
        work = dist.all_reduce(x := torch.ones(2), group=pair.group, async_op=True)
        with interrupter.armed(block=pair.cue):
            work.get_future()
            work.wait()
        pair.see_through()
        with contextlib.suppress(aiocoll.AbortedError):
            assert work.wait() and x.tolist() == work.get_future().wait()[0].tolist() == [2, 2]
        assert work.is_completed() and x.untyped_storage().resizable()
        if pair.count("failed"):
            pair.renew()

    pair.lead(trial, 4)


def check_no_output_is_written_after_an_interrupted_wait():
    pair = Pair(lambda group: dist.all_gather([torch.ones(2), torch.ones(2)], torch.ones(2), group))

    def trial(interrupter):
        blocks = [torch.zeros(2), torch.zeros(2)]
        work, waits = dist.all_gather(blocks, torch.ones(2), pair.group, async_op=True), []
        with interrupter.armed(block=lambda: (waits.append(True), pair.cue())):
            work.wait()
        for x in blocks if waits else ():  # or else the interrupt came before the wait
            x[:] = UNTOUCHED
        pair.see_through()
        with contextlib.suppress(aiocoll.AbortedError):
            work.wait()
        assert not waits or all((x == UNTOUCHED).all() for x in blocks)
        if pair.count("failed"):
            pair.renew()

    pair.lead(trial, 5)


def check_an_interrupt_never_becomes_a_futures_error():
    pair = Pair(lambda group: dist.all_reduce(torch.ones(2), group=group))

    def trial(interrupter):
        work = dist.all_reduce(torch.ones(2), group=pair.group, async_op=True)
        pair.see_through()
        work.wait()
        with interrupter.armed():
            work.get_future().wait()
        assert work.get_future().wait()[0].tolist() == [2, 2]

    pair.lead(trial, 6)


def check_a_receive_from_any_rank_fails_once_its_group_is_aborted():
    group = dist.new_group()
    waiting = dist.irecv(torch.ones(1), group=group)
    dist.barrier()
    group.abort()
    for work in waiting, dist.irecv(torch.ones(1), group=group):
        with pytest.raises(aiocoll.AbortedError):
            work.wait()
    dist.barrier()


def check_aborting_leaves_no_thread_or_descriptor():
    def holdings_after_abort():
        with contextlib.suppress(RuntimeError):  # a quicker rank may have aborted already
            dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().wait()
        dist.distributed_c10d._abort_process_group()
        dist.init_process_group("aiocoll")
        dist.barrier()
        return threading.active_count(), len(os.listdir("/proc/self/fd"))

    _, (threads, descriptors), *_, last = [holdings_after_abort() for _ in range(5)]
    assert last[0] <= threads and last[1] <= descriptors + 4  # a peer's connection may have yet to close


run_checks(globals())
dist.destroy_process_group()
