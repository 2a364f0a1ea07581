"""A closed group refuses every call at once, whether it was whole or broken, and whatever else is still open."""

import asyncio
import inspect

import numpy as np
import pytest
from example_backend import StoreBackend

import aiocoll
from aiocoll.testing import ranks

X = np.zeros(2)
CALLS = {
    **dict.fromkeys(
        ["all_reduce", "broadcast", "reduce", "all_gather", "gather", "reduce_scatter", "all_to_all"], (X,)
    ),
    **dict.fromkeys(["broadcast_object", "all_gather_object", "gather_object", "recv_object"], (0,)),
    **dict.fromkeys(["broadcast_state", "recv_state", "probe"], (0,)),
    **dict.fromkeys(["scan", "exscan"], (X,)),
    **dict.fromkeys(["scatter_object", "all_to_all_object"], ([0, 1],)),
    "send_state": (None, 1),
    "scatter": (np.zeros((2, 2)),),
    "send": (X, 1),
    "recv": (X, 1),
    "send_object": (None, 1),
    "barrier": (),
}
GROUP_CALLS = {"split": (0,), "dup": (), "new_group": ([0],), "agree": (True,), "admit": (), "recover": ()}


def call(target, name):
    return getattr(target, name)(*{**CALLS, **GROUP_CALLS}[name], **{"out": X} if name == "scatter" else {})


def test_these_are_all_the_calls():
    methods = {name for name, _ in inspect.getmembers(aiocoll.Group, inspect.isfunction) if name[0] != "_"}
    assert methods == {*CALLS, *GROUP_CALLS, "abort", "close", "empty", "stats", "wait_broken"}


async def assert_refuses_all(group, names=CALLS):
    for name in *names, *GROUP_CALLS:
        with pytest.raises(RuntimeError, match="closed"):
            await asyncio.wait_for(asyncio.shield(call(group, name)), 20)
    for name in names:
        with pytest.raises(RuntimeError, match="closed"):
            call(group.blocking, name)


@pytest.mark.parametrize("backend", [None, StoreBackend], ids=["engine", "backend"])
@pytest.mark.parametrize("last", [True, False], ids=["world", "dup"])
@pytest.mark.parametrize("broken", [True, False], ids=["broken", "whole"])
async def test_a_closed_group_refuses_every_call(broken, last, backend):
    async with ranks(2, backend=backend) as worlds:
        groups = worlds if last else await asyncio.gather(*(world.dup() for world in worlds))
        await asyncio.gather(*(group.all_reduce(X.copy()) for group in groups))
        if broken:
            groups[0].abort()
        await groups[0].close()
        await assert_refuses_all(groups[0], ["all_reduce", "barrier"] if backend else CALLS)


@pytest.mark.parametrize("closed", ["the old one", "the new one"])
async def test_a_recovered_group_gives_its_error_until_its_successor_closes(closed):
    async with ranks(2) as (old, other):
        old.abort("the cause")
        new, _ = await asyncio.gather(old.recover(), other.recover())
        for name in CALLS:
            work = call(old, name)
            with pytest.raises(aiocoll.AbortedError, match="the cause"):
                await work
            with pytest.raises(aiocoll.AbortedError, match="the cause"):
                call(old.blocking, name)
        assert await old.recover() is new
        await (old if closed == "the old one" else new).close()
        await assert_refuses_all(old)
