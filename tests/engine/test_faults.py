import asyncio
import ctypes
import os
import signal

import numpy as np
import pytest
from processes import after_all_are_ready, die, finish, freeze, line, scripts, survivors

import aiocoll
from aiocoll._runtime.local_group import LocalGroup
from aiocoll._runtime.runtime import Runtime
from aiocoll.testing import run_in_processes


async def killed_in_flight(group):
    works = [group.all_reduce(np.ones(n)) for n in (1 << 20, 5, 1 << 18)] if group.rank != 2 else []
    await after_all_are_ready(group, 2, die)
    errors = await asyncio.gather(*works, return_exceptions=True)
    errors += await asyncio.gather(group.barrier(), group.wait_broken(), return_exceptions=True)
    assert all(isinstance(error, aiocoll.PeerLostError) and error.ranks == [2] for error in errors), errors
    assert f"rank 2 (host {group.members[2].host}, pid {group.members[2].pid}), which is dead" in str(errors[0])
    assert await group.agree(True) and not await group.agree(group.rank != 0)
    new = await group.recover()
    assert new is await group.recover()
    with pytest.raises(aiocoll.PeerLostError):
        await group.barrier()
    return [member.id for member in new.members], int(await new.all_reduce(np.array(group.rank)))


async def test_a_killed_rank_is_named_everywhere_and_the_rest_go_on(transport):
    outcomes = await run_in_processes(killed_in_flight, 4, return_exceptions=True, transport=transport)
    assert survivors(outcomes, 2) == [([0, 1, 3], 4)] * 3


async def late_and_frozen(group):
    await group.barrier()
    if group.rank == 1:
        await group.send_object(None, 0)
        ctypes.PyDLL(None).sleep(3)
    elif group.rank == 2:
        await group.send_object(None, 0)
        freeze()
    else:
        await asyncio.gather(group.recv_object(1), group.recv_object(2))
        try:
            await group.barrier(timeout=0.5)
        finally:
            os.kill(group.members[2].pid, signal.SIGKILL)


async def test_a_timeout_tells_a_late_rank_from_a_frozen_one():
    error = (await run_in_processes(late_and_frozen, 3, return_exceptions=True))[0]
    assert isinstance(error, aiocoll.OpTimeoutError) and error.missing == [1, 2]
    late, frozen = str(error).split("Rank ")[1:]
    assert late.startswith("1 ") and "has not called it" in late and "test_faults.py:" in late
    assert frozen.startswith("2 ") and "frozen" in frozen


async def frozen_then_woken(group):
    await after_all_are_ready(group, 0, freeze)
    with pytest.raises(aiocoll.PeerLostError) as caught:
        await group.barrier()  # the woken rank may yet finish this one, from what the others sent before they gave up
        await group.barrier()
    assert caught.value.ranks == [0]
    if group.rank == 0:
        for call in group.agree(True), group.recover(min_size=1):
            with pytest.raises(aiocoll.PeerLostError, match="rank 0 was left out"):
                await call
        return "told"
    new = await group.recover()
    os.kill(group.members[0].pid, signal.SIGCONT)
    return [int(await new.all_reduce(np.array(1))) for _ in range(1000)][-1]


async def test_a_frozen_rank_is_left_out_and_told_so_when_it_wakes(transport):
    assert await run_in_processes(frozen_then_woken, 3, peer_timeout=1, transport=transport) == ["told", 2, 2]


async def test_a_rank_that_is_stopped_again_and_again_still_finds_a_frozen_peer(port):
    source = """
        async def main():
            group = await aiocoll.init(peer_timeout=1)
            print("ready")
            print(type(await group.wait_broken()).__name__)
        asyncio.run(main())
    """
    async with scripts(source, 2, port) as (watcher, frozen):
        assert [await line(watcher), await line(frozen)] == ["ready"] * 2
        frozen.send_signal(signal.SIGSTOP)
        verdict = asyncio.ensure_future(line(watcher))
        for number in [signal.SIGSTOP, signal.SIGCONT] * 30:
            watcher.send_signal(number)
            if (await asyncio.wait([verdict], timeout=0.6))[0]:
                break
        assert verdict.done() and "PeerLostError" in verdict.result()


async def test_stopping_the_whole_job_loses_nobody(port):
    source = """
        async def main():
            async with aiocoll.init(peer_timeout=1) as group:
                print("ready")
                sys.stdin.readline()
                await group.barrier()
        asyncio.run(main())
    """
    async with scripts(source, 2, port) as processes:
        assert [await line(process) for process in processes] == ["ready"] * 2
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(1.5)
        for process in processes:
            process.send_signal(signal.SIGCONT)
            process.stdin.write(b"\n")
        assert [await finish(process) for process in processes] == [""] * 2


async def aborts_after_each_call(group):
    for _ in range(100):
        assert await group.all_reduce(np.ones(1)) == 2
        if group.rank == 1:
            group.abort()
        await group.wait_broken()
        group = await group.recover()
        await asyncio.sleep(0.001 * group.rank)  # so that rank 0 has gone to sleep in its call


async def test_a_fault_does_not_overtake_the_data_sent_before_it():
    await run_in_processes(aborts_after_each_call, 2)


async def dies_before_first_call(world):
    group = await world.new_group([0, 1])
    await after_all_are_ready(world, 1, die)
    await group.all_reduce(np.ones(1), timeout=None)


async def test_a_death_before_a_new_groups_first_call_is_reported():
    (error,) = survivors(await run_in_processes(dies_before_first_call, 2, return_exceptions=True), 1)
    assert isinstance(error, aiocoll.PeerLostError) and error.ranks == [1]


async def closes_while_peer_is_frozen(group):
    await after_all_are_ready(group, 1, freeze)
    work = group.barrier()
    await group.close(timeout=0.1)
    os.kill(group.members[1].pid, signal.SIGKILL)
    return type(work.exception())


async def test_close_does_not_wait_for_a_frozen_peer():
    outcomes = await run_in_processes(closes_while_peer_is_frozen, 2, return_exceptions=True, peer_timeout=None)
    assert survivors(outcomes, 1) == [aiocoll.AbortedError]


async def dies_while_a_group_forms(group, moment):
    if group.rank == 3:
        setattr(Runtime if moment == "open_group" else LocalGroup, moment, lambda *_: die())
    with pytest.raises(aiocoll.PeerLostError, match=rf'"world" lost rank 3 .*pid {group.members[3].pid}') as caught:
        await group.split(0, -group.rank)
        await group.barrier()  # its engine may have done its part before it died
    return caught.value.ranks


@pytest.mark.parametrize("moment", ["open_group", "until_greeted"])
async def test_a_death_while_a_group_forms_is_named_as_the_parent_numbers_it(moment):
    outcomes = await run_in_processes(dies_while_a_group_forms, 4, moment, return_exceptions=True)
    assert survivors(outcomes, 3) == [[3]] * 3
