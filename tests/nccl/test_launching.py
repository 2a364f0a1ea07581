"""One thread launches on a GPU, in an order that all ranks share, and runs ahead of the kernels."""

import asyncio
import os
import random
import threading

import numpy as np
import pytest
from conformance import same
from nccl.rig import check_sum, held, still_pending, until, values

from aiocoll import AbandonedError, AbortedError
from aiocoll._nccl.launcher import MOST_IN_FLIGHT


def our_threads():
    return sorted(thread.name for thread in threading.enumerate() if thread.name.startswith("aiocoll-la"))


def in_flight(group):
    return len(group._dispatcher.executor()._pipelines[None].events)


async def call_in_any_order(group, cupy):
    rank, size = group.rank, group.size
    groups = {(0, 1, 2): group, (2, 1, 0): await group.new_group([2, 1, 0])}
    groups |= {pair: await group.new_group(pair) for pair in [(0, 1), (1, 2), (0, 2)] if rank in pair}

    async def total(members):
        x = await groups[members].all_reduce(cupy.asarray(values(rank)))
        same(x.get(), sum(map(values, members)))

    async def send(tag):
        await group.send(cupy.asarray(values(rank + tag)), (rank + 1) % size, tag)

    async def receive(tag):
        x = await group.recv(cupy.asarray(values(99)), (rank - 1) % size, tag)
        same(x.get(), values((rank - 1) % size + tag))

    rng = random.Random(rank)
    for _ in range(8):
        calls = [*map(total, groups), *map(send, range(2)), *map(receive, range(2))]
        await asyncio.gather(*rng.sample(calls, len(calls)))
    assert our_threads() == ["aiocoll-launcher"]

    # A call that waits for a rank holds up no other, though that rank makes it only once the other has ended.
    first, second = total((0, 1, 2)), total((2, 1, 0))
    if rank == 0:
        await asyncio.gather(first, second)
    else:
        await second
        await first
    await group.close()
    assert our_threads() == []


@pytest.mark.parametrize("transport", ["auto", "tcp"])
async def test_ranks_may_call_their_groups_and_messages_in_different_orders(on, transport):
    await on(call_in_any_order, 3, transport=transport)


async def call_two_groups(group, cupy, sets_switch):
    """Gives whether the second group's kernel is left to NCCL to order."""
    if sets_switch:  # too late, since another library has used NCCL
        import cupy.cuda.nccl as nccl

        x, other = cupy.asarray(values(0)), nccl.NcclCommunicator(1, nccl.get_unique_id(), 0)
        arguments = x.data.ptr, x.data.ptr, x.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0
        (thread := threading.Thread(target=lambda: (x.device.use(), other.allReduce(*arguments)))).start()
        thread.join()
        os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] = "1"
    twin, side = await group.dup(), cupy.cuda.Stream(non_blocking=True)
    await asyncio.gather(check_sum(group, cupy), check_sum(twin, cupy))
    x, y, waits = cupy.asarray(values(group.rank)), cupy.asarray(values(group.rank)), []
    cupy.cuda.Stream.null.synchronize()
    wait = cupy.cuda.runtime.streamWaitEvent
    cupy.cuda.runtime.streamWaitEvent = lambda *arguments: (waits.append(arguments), wait(*arguments))
    with held(cupy, side):
        with side:
            first = group.all_reduce(x)
        await until(lambda: in_flight(group))
        second = twin.all_reduce(y)
        await until(lambda: in_flight(twin))
        assert await still_pending(second)
    for total in await asyncio.gather(first, second):
        same(total.get(), values(0) + values(1))
    return len(waits) == 2


@pytest.mark.parametrize("switch", ["unset", "set at the start", "set too late"])
async def test_kernels_of_two_groups_start_in_the_order_of_their_launches(on, switch, monkeypatch):
    monkeypatch.delenv("NCCL_LAUNCH_ORDER_IMPLICIT", raising=False)
    if switch == "set at the start":
        monkeypatch.setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    assert await on(call_two_groups, 2, switch == "set too late") == [switch == "set at the start"] * 2


async def call_with_keys(group, cupy):
    rank, size, rng = group.rank, group.size, random.Random(group.rank)

    async def total(number, key):
        x = await group.all_reduce(cupy.asarray(values(rank) + number), key=key)
        same(x.get(), sum(values(other) + number for other in range(size)))

    for _ in range(4):
        keyed = [total(key, key) for key in rng.sample(range(6), 6)]
        keyed.insert(rng.randrange(7), total(9, None))
        await asyncio.gather(*keyed)

    x = cupy.asarray(values(rank))
    if rank == 0:
        with pytest.raises(TimeoutError, match=r"key='late'.*Rank 1"):
            await group.all_reduce(x, key="late", timeout=0.05)
    await group.barrier()
    if rank:
        with pytest.raises(AbandonedError):
            await group.all_reduce(x, key="late")
    same(x.get(), values(rank))

    with held(cupy, cupy.cuda.get_current_stream()):
        work = group.all_reduce(x, key="launched")
        await until(lambda: in_flight(group))
        if rank == 0:
            work.cancel()
        assert await still_pending(work)
    await asyncio.wait([work])
    assert work.cancelled() is (rank == 0)
    same(x.get(), sum(map(values, range(size))))
    await check_sum(group, cupy)


async def test_keyed_calls_share_the_launch_order_and_giving_one_up_breaks_nothing(on):
    await on(call_with_keys, 3)


async def run_ahead(group, cupy):
    await check_sum(group, cupy)
    arrays = [cupy.asarray(values(group.rank) + index) for index in range(MOST_IN_FLIGHT + 10)]
    with held(cupy, cupy.cuda.get_current_stream()):
        works = [*map(group.all_reduce, arrays), group.barrier()]
        await until(lambda: in_flight(group) == MOST_IN_FLIGHT)
        assert await still_pending(*works)  # the barrier too: collectives end in order
    await works[-1]
    for index, x in enumerate(await asyncio.gather(*works[:-1])):
        same(x.get(), sum(values(rank) + index for rank in range(group.size)))


@pytest.mark.parametrize("size", [1, 3])
async def test_later_calls_are_launched_before_earlier_kernels_run(on, size):
    await on(run_ahead, size)


async def withhold_confirmation(group, cupy):
    await check_sum(group, cupy)
    executor, confirmed = group._dispatcher.executor(), []
    real = executor.advance

    def advance(stream, finished, error):
        """On rank 0 the kernels run, and the group breaks before it says that they ended well."""
        if group.rank or executor.broken:
            real(stream, finished, error)
            confirmed.extend(range(finished))

    await group.barrier()
    executor.advance = advance
    works = [group.all_reduce(cupy.asarray(values(group.rank))) for _ in range(5)]
    await until(lambda: group.rank == 0 or len(confirmed) == 5)
    assert await still_pending(*works)
    await group.store.barrier("run", group.rank, group.size)
    group.abort("enough")
    assert {type(error) for error in await asyncio.gather(*works, return_exceptions=True)} == {AbortedError}


async def test_no_call_succeeds_until_every_rank_has_confirmed_it(on):
    await on(withhold_confirmation, 4)


async def count_launches(group, cupy):
    import cupy.cuda.nccl as nccl

    def arrays():
        return {
            "a": cupy.asarray(values(1))[::2],
            "b": cupy.asarray(np.ones(3, np.int16)),
            "c": cupy.asarray(values(2)),
        }

    result = await group.all_reduce(arrays(), "max")
    for key, x in arrays().items():
        same(result[key].get(), x.get())
    await group.broadcast(arrays())
    await (group.recv(arrays(), 0) if group.rank else group.send(arrays(), 1))
    way = ("send", "recv")[group.rank]
    assert nccl._launches == [["allReduce"] * 3, ["broadcast"] * 3, [way], [way] * 3]  # the single one connects


async def test_a_list_or_dict_is_one_launch(on_standin):
    await on_standin(count_launches, 2)


async def close_alone(group, cupy):
    await check_sum(group, cupy)
    twin, x = await group.dup(), cupy.asarray(values(group.rank, 1 << 18))
    await check_sum(twin, cupy)
    await (twin.recv(x[:1], 0) if group.rank else twin.send(x[:1], 1))
    if group.rank == 0:
        await twin.send(x, 1)
        await twin.close()
        assert not [thread for thread in threading.enumerate() if thread.name == "aiocoll-nccl"]
    else:
        with held(cupy, cupy.cuda.get_current_stream()):  # so that the sender's kernel may end long before this one
            work = twin.recv(x, 0)
            assert await still_pending(work)
        same((await work).get(), values(0, 1 << 18))
    await check_sum(group, cupy)


async def test_a_rank_that_closes_alone_waits_for_nobody_and_loses_no_message(on):
    await on(close_alone, 2)
