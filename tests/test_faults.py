import asyncio
import ctypes
import gc
import os
import signal
import weakref
from pathlib import Path

import numpy as np
import pytest
from control_support import until
from processes import finish, line, scripts

import aiocoll
from aiocoll._control import consensus, recovery
from aiocoll._control.diagnosis import Status
from aiocoll.testing import ranks, run_in_loop, run_in_processes


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


async def after_all_are_ready(group, rank, fault):
    """The fault comes once every other rank has passed this point, which a barrier alone would not promise."""
    if group.rank != rank:
        return await group.send_object(None, rank)
    for other in range(group.size):
        if other != rank:
            await group.recv_object(other)
    fault()


def survivors(outcomes, *dead):
    assert all(isinstance(outcomes[rank], ChildProcessError) for rank in dead), outcomes
    return [outcome for rank, outcome in enumerate(outcomes) if rank not in dead]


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


async def changes_what_it_lent(group):
    """A large block is fetched from the sender's own array, which the sender may reuse once its call has failed."""
    x = np.ones(1 << 13)
    await group.all_gather(x)  # in which each rank finds that it can fetch
    if group.rank == 1:
        work = group.all_gather(x)
        freeze()
        return (await asyncio.gather(work, return_exceptions=True))[0]
    stat = Path(f"/proc/{group.members[1].pid}/task")
    await until(lambda: all(") T " in path.read_text() for path in stat.glob("*/stat")))
    await asyncio.gather(group.all_gather(x, timeout=0.05), return_exceptions=True)
    x[:] = -1
    os.kill(group.members[1].pid, signal.SIGCONT)
    await group.agree(True)


async def test_no_rank_reads_an_array_that_its_owner_has_taken_back():
    result = (await run_in_processes(changes_what_it_lent, 2, return_exceptions=True))[1]
    assert isinstance(result, aiocoll.AbortedError) or (result == 1).all()


async def locks_itself_midway(group):
    for step in range(4):
        if step == 2:  # as a service that drops its privileges: from now on no peer may fetch from this process
            if os.geteuid() == 0:
                os.setresuid(65534, 65534, 0)
            ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE
        blocks = [np.arange(group.size * 300_000).reshape(group.size, -1) * (rank + step) for rank in range(group.size)]
        assert np.array_equal(await group.all_to_all(blocks[group.rank]), [x[group.rank] for x in blocks])
    await group.barrier()
    if os.getresuid()[2] == 0:
        os.seteuid(0)


async def test_blocks_are_copied_once_fetching_them_is_refused():
    await run_in_processes(locks_itself_midway, 3)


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


async def test_the_store_moves_when_its_host_dies_and_newcomers_find_it(port):
    source = """
        async def main():
            async with aiocoll.join() if RANK == 9 else aiocoll.init() as group:
                if RANK != 9:
                    print("ready")
                    await group.wait_broken()
                    group = await group.recover(min_size=3)
                await group.store.barrier("all", group.rank, group.size)
                print([member.id for member in group.members], await group.all_gather_object(RANK))
        asyncio.run(main())
    """
    async with scripts(source, 3, port) as processes:
        assert [await line(process) for process in processes] == ["ready"] * 3
        async with scripts(source, 3, port, ranks=[9]) as (newcomer,):
            processes[0].kill()
            for process in *processes[1:], newcomer:
                assert await finish(process) == "[1, 2, 3] [1, 2, 9]\n"


async def test_a_separate_store_that_is_silent_during_recovery_is_kept(port):
    source = f"""
        async def main():
            async with aiocoll.serve_store("127.0.0.1", {port}):
                print("ready")
                sys.stdin.readline()
        asyncio.run(main())
    """
    address = f"tcp://127.0.0.1:{port}"
    async with scripts(source, 1, port) as (store,):
        assert await line(store) == "ready"
        async with aiocoll.init(address, rank=0, world_size=1) as first:
            store.send_signal(signal.SIGSTOP)
            group = await first.recover()
            store.send_signal(signal.SIGCONT)
            for grown in await asyncio.gather(group.recover(min_size=2), aiocoll.join(address, timeout=30)):
                assert grown.size == 2
                await grown.close()


async def second_death(group, victim, moment):
    await after_all_are_ready(group, 4, die)
    await group.wait_broken()
    if group.rank == victim:
        if moment == "before its vote":
            die()
        elif moment == "before the plan":
            recovery.Recovery._keep_store = lambda *_: die()
        elif moment == "while connecting":
            recovery.form = lambda *_: die()
        else:
            real = recovery.form

            async def form(*args):
                await real(*args)
                die()

            recovery.form = form
    return await (await group.recover()).all_gather_object(group.rank)


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("moment", ["before its vote", "before the plan", "while connecting", "once connected"])
async def test_recovery_survives_another_death(victim, moment):
    outcomes = await run_in_processes(second_death, 5, victim, moment, return_exceptions=True)
    assert survivors(outcomes, victim, 4) == [[rank for rank in range(4) if rank != victim]] * 3


async def dies_while_agreeing(group, notes):
    """Rank 0 votes no, and dies when only some of its notes are out."""
    if group.rank == 0:

        def tell(self, topic, value, ranks=None):
            nonlocal notes
            for rank in range(self.size):
                notes -= rank != 0
                if notes < 0:
                    die()
                real(self, topic, value, [rank])

        real, consensus.Mesh.tell = consensus.Mesh.tell, tell
    await after_all_are_ready(group, 0, lambda: None)
    return await group.agree(group.rank != 0)


@pytest.mark.parametrize("notes", range(6))
async def test_survivors_agree_whenever_a_rank_dies_in_the_vote(notes):
    answers = survivors(await run_in_processes(dies_while_agreeing, 4, notes, return_exceptions=True), 0)
    assert answers in ([True] * 3, [False] * 3)


async def test_all_ranks_recover_from_a_timeout(transport):
    async def rank(group):
        for _ in range(3):
            with pytest.raises(aiocoll.GroupError):
                await (group.barrier(timeout=0.01) if group.rank else group.recv_object(1))
            group = await group.recover()
        return await group.all_gather_object(group.rank)

    assert await run_in_loop(rank, 3, transport=transport) == [[0, 1, 2]] * 3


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


async def test_half_of_the_ranks_are_too_few_unless_min_size_says_so():
    async with ranks(2) as (group, peer):
        await peer.close()
        with pytest.raises(aiocoll.PeerLostError, match=r"recover\(min_size=1\)"):
            await group.recover()
        assert (await group.recover(min_size=1)).size == 1


async def test_a_rank_that_never_calls_recover_is_left_out_if_enough_do():
    async with ranks(3) as (first, second, stuck):
        with pytest.raises(aiocoll.InitTimeoutError) as caught:
            await first.recover(timeout=0.05)
        assert caught.value.missing == [1, 2]
        new = await asyncio.gather(first.recover(timeout=0.5), second.recover(timeout=0.5))
        assert [group.size for group in new] == [2, 2]
        with pytest.raises(aiocoll.PeerLostError, match="did not call recover"):
            await stuck.recover()


async def test_agree_meets_recover_as_a_no():
    async def rank(group):
        return (group.rank == 0 or not await group.agree(True)) and (await group.recover()).size

    assert await run_in_loop(rank, 2) == [2, 2]


@pytest.mark.parametrize("broken", [False, True], ids=["whole", "broken"])
async def test_agree_times_out_and_names_the_late_rank_and_its_last_call(broken):
    async with ranks(2, peer_timeout=2) as (group, late):
        await asyncio.gather(group.barrier(), late.barrier())
        if broken:
            late.abort()
            await group.wait_broken()
            await until(lambda: Status.read(group._core.survey()[1]).last)  # which a heartbeat brings
        last_call = r"Rank 1 \(host .*\) has not called it: its last (known )?call was seq=1 at test_faults.py:"
        with pytest.raises(aiocoll.OpTimeoutError, match=last_call) as caught:
            await group.agree(False, timeout=0.05)
        assert (caught.value.op, caught.value.missing) == ("agree", [1])
        assert await late.agree(True) is False
        assert isinstance(await late.wait_broken(), aiocoll.AbortedError)


@pytest.mark.parametrize("turns", [1, 2, 50])
async def test_a_cancelled_agree_breaks_the_group_and_its_vote_counts(turns):
    async with ranks(2) as (group, late):
        task = asyncio.create_task(group.agree(False))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        assert isinstance(await late.wait_broken(), aiocoll.AbortedError)
        assert await late.agree(True) is False


async def test_a_rank_that_skips_a_collective_to_vote_no_frees_the_others(transport):
    async def rank(group):
        if group.rank:
            with pytest.raises(aiocoll.MismatchError, match=r"rank 0 called agree\(\) at test_faults.py:"):
                await group.all_reduce(np.ones(3))
        return await group.agree(group.rank != 0), (await group.recover()).size

    assert await run_in_loop(rank, 3, op_timeout=None, transport=transport) == [(False, 3)] * 3


async def test_admit_takes_in_newcomers_and_otherwise_changes_nothing(port, transport):
    address = f"tcp://127.0.0.1:{port}"
    first = await asyncio.gather(*(aiocoll.init(address, rank=r, world_size=2, transport=transport) for r in range(2)))
    assert await asyncio.gather(*(group.admit() for group in first)) == first
    with pytest.raises(aiocoll.InitTimeoutError, match="nobody admitted"):
        await aiocoll.join(address, timeout=0.2)
    groups, joining = first, asyncio.gather(aiocoll.join(address), aiocoll.join(address))
    while len(await first[0].store._roster(waiting_only=True)) < 2:
        assert not joining.done()
    groups = await asyncio.gather(*(group.admit() for group in groups)) + await joining
    assert [member.id for member in groups[0].members] == [0, 1, 2, 3]
    assert await asyncio.gather(*(group.all_reduce(np.array(group.rank)) for group in groups)) == [6] * 4
    with pytest.raises(RuntimeError, match="replaced"):
        first[0].barrier()
    await asyncio.gather(*(group.close() for group in first + groups[2:]))


async def test_recover_can_wait_for_a_newcomer_and_then_do_without():
    async def rank(group):
        with pytest.raises(aiocoll.InitTimeoutError, match="too few newcomers"):
            await group.recover(min_size=3, timeout=0.2)
        return (await group.recover(min_size=2)).size

    assert await run_in_loop(rank, 2) == [2, 2]


async def test_a_newcomer_outlasts_a_store_restart_and_a_failed_invitation(port, monkeypatch):
    async def refuse_once(*_):
        monkeypatch.undo()
        raise OSError("no descriptors")

    address = f"tcp://127.0.0.1:{port}"
    async with aiocoll.serve_store("127.0.0.1", port):
        first = await aiocoll.init(address, rank=0, world_size=1)
    async with aiocoll.serve_store("127.0.0.1", port), aiocoll.connect_store("127.0.0.1", port) as store, first:
        joining, part = asyncio.create_task(aiocoll.join(address, peer_timeout=None)), await first.dup()
        while not await store._roster(waiting_only=True):
            assert not joining.done()
        assert await part.admit() is part
        monkeypatch.setattr(recovery, "form", refuse_once)
        assert await first.admit() is first
        while (group := await first.admit()) is first:
            assert not joining.done()
        async with await joining as newcomer:
            assert newcomer.members == group.members and group.size == 2


async def test_many_recoveries_keep_no_old_group_alive():
    async with ranks(1) as (group,):
        earlier = weakref.ref((group := await group.recover())._mesh)
        for _ in range(5):
            group = await group.recover()
        await until(lambda: gc.collect() >= 0 and earlier() is None)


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
