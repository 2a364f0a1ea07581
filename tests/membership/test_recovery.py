import asyncio
import gc
import signal
import socket
import weakref

import numpy as np
import pytest
from control_support import until
from processes import after_all_are_ready, die, finish, line, scripts, survivors

import aiocoll
from aiocoll._rendezvous import meeting
from aiocoll._rendezvous.job_store import JobStore
from aiocoll._runtime import successor
from aiocoll._runtime.endpoint import Endpoint
from aiocoll._runtime.joining import Invitations
from aiocoll.testing import ranks, run_in_loop, run_in_processes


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
            successor.SuccessorBuilder._members = lambda *_: die()
        elif moment == "while connecting":
            successor.form = lambda *_, **__: die()
        else:
            real = successor.form

            async def form(*args, **options):
                await real(*args, **options)
                die()

            successor.form = form
    return await (await group.recover()).all_gather_object(group.rank)


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("moment", ["before its vote", "before the plan", "while connecting", "once connected"])
async def test_recovery_survives_another_death(victim, moment):
    outcomes = await run_in_processes(second_death, 5, victim, moment, return_exceptions=True)
    assert survivors(outcomes, victim, 4) == [[rank for rank in range(4) if rank != victim]] * 3


async def test_all_ranks_recover_from_a_timeout(transport):
    async def rank(group):
        for _ in range(3):
            with pytest.raises(aiocoll.GroupError):
                await (group.barrier(timeout=0.01) if group.rank else group.recv_object(1))
            group = await group.recover()
        return await group.all_gather_object(group.rank)

    assert await run_in_loop(rank, 3, transport=transport) == [[0, 1, 2]] * 3


async def test_ranks_that_have_closed_are_not_missed():
    async with ranks(3) as (group, *peers):
        await asyncio.gather(*(peer.close() for peer in peers))
        assert (await group.recover()).size == 1


async def test_a_rank_that_never_calls_recover_is_left_out_if_enough_do():
    async with ranks(3) as (first, second, stuck):
        with pytest.raises(aiocoll.InitTimeoutError) as caught:
            await first.recover(timeout=0.05)
        assert caught.value.missing == [1, 2]
        new = await asyncio.gather(first.recover(timeout=0.5), second.recover(timeout=0.5))
        assert [group.size for group in new] == [2, 2]
        with pytest.raises(aiocoll.PeerLostError, match="did not call recover"):
            await stuck.recover()


async def test_a_late_rank_is_kept_if_another_ranks_min_size_needs_it():
    async with ranks(3) as (first, second, late):
        waiting = asyncio.ensure_future(second.recover(min_size=3))
        with pytest.raises(aiocoll.InitTimeoutError) as caught:
            await first.recover(timeout=0.5)
        assert caught.value.missing == [2]
        assert [group.size for group in await asyncio.gather(first.recover(), waiting, late.recover())] == [3] * 3


async def test_a_newcomer_takes_the_place_of_a_rank_that_never_calls_recover(port):
    address = f"tcp://127.0.0.1:{port}"
    old = await asyncio.gather(*(aiocoll.init(address, rank=rank, world_size=3) for rank in range(3)))
    joining = asyncio.ensure_future(aiocoll.join(address))
    while not await old[0].store._client.queue():
        assert not joining.done()
    new = await asyncio.gather(*(group.recover(min_size=3, timeout=0.5) for group in old[:2]), joining)
    assert [member.id for member in new[0].members] == [0, 1, 3]
    await asyncio.gather(*(group.close() for group in (*old, new[2])))


async def test_a_newcomer_that_cannot_be_reached_is_not_let_in(port, monkeypatch, caplog):
    address, real = f"tcp://127.0.0.1:{port}", Endpoint.open
    async with aiocoll.init(address, rank=0, world_size=1) as group:
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            wrong = closed.getsockname()[1]
            monkeypatch.setattr(Endpoint, "open", lambda *args: real(*args).replace(port=wrong))
            joining = asyncio.ensure_future(aiocoll.join(address))
            while not await group.store._client.queue():
                assert not joining.done()
            assert await group.admit() is group
        assert f":{wrong} does not answer" in caplog.text and "advertise=" in caplog.text
        joining.cancel()
        await asyncio.wait([joining])


async def test_admit_takes_in_newcomers_and_otherwise_changes_nothing(port, transport):
    address = f"tcp://127.0.0.1:{port}"
    first = await asyncio.gather(*(aiocoll.init(address, rank=r, world_size=2, transport=transport) for r in range(2)))
    assert await asyncio.gather(*(group.admit() for group in first)) == first
    with pytest.raises(aiocoll.InitTimeoutError, match="nobody admitted"):
        await aiocoll.join(address, timeout=0.2)
    groups, joining = first, asyncio.gather(aiocoll.join(address), aiocoll.join(address))
    while len(await first[0].store._client.queue()) < 2:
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
    async def refuse_once(*_, **__):
        monkeypatch.undo()
        raise OSError("no descriptors")

    address = f"tcp://127.0.0.1:{port}"
    async with aiocoll.serve_store("127.0.0.1", port):
        first = await aiocoll.init(address, rank=0, world_size=1)
    async with aiocoll.serve_store("127.0.0.1", port), aiocoll.connect_store("127.0.0.1", port) as store, first:
        joining, part = asyncio.create_task(aiocoll.join(address, peer_timeout=None)), await first.dup()
        while not await store._client.queue():
            assert not joining.done()
        assert await part.admit() is part
        monkeypatch.setattr(successor, "form", refuse_once)
        assert await first.admit() is first
        while (group := await first.admit()) is first:
            assert not joining.done()
        async with await joining as newcomer:
            assert newcomer.members == group.members and group.size == 2


async def test_many_recoveries_keep_no_old_group_alive():
    async with ranks(1) as (group,):
        earlier = weakref.ref((group := await group.recover())._local)
        for _ in range(5):
            group = await group.recover()
        await until(lambda: gc.collect() >= 0 and earlier() is None)


async def carry_on(group):
    """As the tutorial does: the members of the first group in which a step counts."""
    while True:
        (outcome,) = await asyncio.gather(group.barrier(), return_exceptions=True)
        if await group.agree(outcome is None):
            return [member.id for member in group.members]
        group = await group.recover(min_size=1)


@pytest.mark.parametrize("step", ["newcomers", "send", "form", "move_to"])
async def test_cancelling_admit_at_any_step_leaves_one_group(step, port, monkeypatch):
    def cancel_then(*args, **options):
        loop.call_soon_threadsafe(admits[0].cancel)
        return real(*args, **options)

    async def member(group, admit):
        await asyncio.wait([admit])
        failed = admit.cancelled() or admit.exception()
        group = await group.recover(min_size=1) if failed else admit.result()
        return await carry_on(group if group.size == 4 else await group.recover(min_size=4))

    async def newcomer():
        joined.append(await aiocoll.join(address))
        return await carry_on(joined[0])

    owner = {"form": successor, "move_to": JobStore, "send": Invitations}.get(step, successor.SuccessorBuilder)
    address, loop, real, joined = f"tcp://127.0.0.1:{port}", asyncio.get_running_loop(), getattr(owner, step), []
    groups = await asyncio.gather(*(aiocoll.init(address, rank=rank, world_size=3) for rank in range(3)))
    joining = asyncio.create_task(newcomer())
    while not await groups[0].store._client.queue():
        assert not joining.done()
    monkeypatch.setattr(owner, step, cancel_then)
    admits = [asyncio.create_task(group.admit()) for group in groups]
    assert await asyncio.gather(*map(member, groups, admits), joining) == [[0, 1, 2, 3]] * 4
    await asyncio.gather(*(group.close() for group in groups + joined))


async def test_a_second_recover_goes_by_its_own_quorum_and_min_size_lowers_none():
    async with ranks(3) as (group, *_):
        with pytest.raises(aiocoll.InitTimeoutError, match=r"Rank 1 \(host .*\) has not called it"):
            await group.recover(min_size=1, timeout=0.05)
        assert (await group.recover(quorum=1, timeout=0.05)).size == 1


async def test_a_wait_for_newcomers_names_who_asked_for_them():
    async with ranks(2, timeout=None, peer_timeout=None) as (first, second):
        errors = await asyncio.gather(first.recover(timeout=1), second.recover(5, 1), return_exceptions=True)
    assert all("There are 2 ranks, rank 1 asked for 5, and too few newcomers came" in str(error) for error in errors)


async def test_a_recovery_says_whom_it_waits_for_and_how_to_free_a_rank_from_another_group(monkeypatch, caplog):
    async def rank(world):
        part = await world.dup()
        await world.agree(True)
        if world.rank:
            with pytest.raises(aiocoll.AbortedError):
                await part.barrier()
            return (await world.recover()).size
        recovering = asyncio.create_task(world.recover())
        await until(lambda: "If a rank waits in another group, abort() that group first" in caplog.text)
        part.abort()
        return (await recovering).size

    monkeypatch.setattr(meeting, "REPORT_AFTER", 0.05)
    assert await run_in_loop(rank, 2) == [2, 2]


async def test_a_rank_that_leaves_only_a_part_of_the_job_keeps_the_store(port):
    groups = await asyncio.gather(*(aiocoll.init(f"tcp://127.0.0.1:{port}", rank=r, world_size=3) for r in range(3)))
    await groups[0].store.set("config", 1)
    parts = await asyncio.gather(*(group.dup() for group in groups))
    await parts[0].close()
    await asyncio.gather(*(part.recover() for part in parts[1:]))
    assert [await group.store.get("config", timeout=0) for group in groups] == [1] * 3
    await asyncio.gather(*(group.close() for group in groups))


async def test_newcomers_find_the_job_when_a_part_of_it_recovered_first(port):
    source = """
        async def main():
            async with aiocoll.join() if RANK == 9 else aiocoll.init() as group:
                if RANK != 9:
                    part = await group.split(RANK // 2)
                    print("ready")
                    await group.wait_broken()
                    if RANK >= 2:
                        await part.recover()
                    group = await group.recover(min_size=4)
                await group.store.barrier("all", group.rank, group.size)
                print(await group.all_gather_object(RANK))
        asyncio.run(main())
    """
    async with scripts(source, 4, port) as processes:
        assert [await line(process) for process in processes] == ["ready"] * 4
        processes[0].kill()
        await processes[0].wait()
        async with scripts(source, 4, port, ranks=[9]) as (newcomer,):
            for process in *processes[1:], newcomer:
                assert await finish(process) == "[1, 2, 3, 9]\n"


async def test_a_host_of_the_store_that_was_frozen_can_come_back(port):
    source = """
        import logging
        logging.disable(logging.WARNING)

        async def main():
            async with aiocoll.init(peer_timeout=1) as group:
                print("ready")
                await group.wait_broken()
                if RANK:
                    group = await group.recover()
                    print("recovered")
                    group = await group.recover(min_size=3)
                    return print(await group.all_gather_object(RANK))
            async with aiocoll.join() as group:
                print(await group.all_gather_object(RANK))
        asyncio.run(main())
    """
    async with scripts(source, 3, port) as processes:
        assert [await line(process) for process in processes] == ["ready"] * 3
        processes[0].send_signal(signal.SIGSTOP)
        assert [await line(process) for process in processes[1:]] == ["recovered"] * 2
        processes[0].send_signal(signal.SIGCONT)
        assert [await finish(process) for process in processes] == ["[1, 2, 0]\n"] * 3


async def test_admit_times_out_and_names_a_late_member(port):
    address = f"tcp://127.0.0.1:{port}"
    groups = await asyncio.gather(*(aiocoll.init(address, rank=r, world_size=2, op_timeout=0.1) for r in range(2)))
    joining = asyncio.create_task(aiocoll.join(address))
    while not await groups[0].store._client.queue():
        assert not joining.done()
    with pytest.raises(aiocoll.OpTimeoutError) as caught:
        await groups[0].admit()
    assert (caught.value.op, caught.value.missing) == ("admit", [1])
    new = await asyncio.gather(*(group.recover() for group in groups), joining)
    assert [group.size for group in new] == [3] * 3
    await asyncio.gather(*(group.close() for group in groups + new))


async def test_admit_takes_its_place_in_the_order_on_every_rank_alike():
    async def step(group):
        return int(await group.all_reduce(np.array(1)))

    async def rank(group):
        return await asyncio.gather(group.admit(), step(group)) == [group, 3]

    assert await run_in_loop(rank, 3) == [True] * 3


async def test_newcomers_stay_when_the_rank_that_called_them_dies_after_the_last_vote(port):
    source = """
        if RANK == 0:
            aiocoll._rendezvous.job_store.JobStore.move_to = lambda *_: os._exit(0)

        async def main():
            async with aiocoll.join() if RANK == 9 else aiocoll.init() as group:
                while group.size == 3:
                    try:
                        group = await group.admit()
                    except aiocoll.PeerLostError:
                        group = await group.recover()
                await group.wait_broken()
                print(await (await group.recover()).all_gather_object(RANK))
        asyncio.run(main())
    """
    async with aiocoll.serve_store("127.0.0.1", port), scripts(source, 3, port, ranks=[0, 1, 2, 9]) as processes:
        assert [await finish(process) for process in processes[1:]] == ["[1, 2, 9]\n"] * 3


async def test_an_old_group_recovers_to_the_latest():
    async with ranks(1) as (first,):
        second = await first.recover()
        latest = await (await second.recover()).recover()
        assert await first.recover() is await second.recover() is latest


async def test_a_minority_cut_off_in_the_last_ballot_cannot_go_on_with_the_newcomers(port):
    source = """
        successor = aiocoll._runtime.successor
        real = successor.form

        async def form(*args, **options):
            group = await real(*args, **options)
            if RANK in (1, 2):
                signal.raise_signal(signal.SIGSTOP)
            return group

        successor.form = form

        async def main():
            async with aiocoll.join() if RANK == 9 else aiocoll.init(peer_timeout=2) as group:
                try:
                    while await group.admit() is group:
                        pass
                except aiocoll.PeerLostError:
                    print(*await asyncio.gather(group.recover(), return_exceptions=True))
        asyncio.run(main())
    """
    async with scripts(source, 3, port, ranks=[0, 1, 2, 9]) as processes:
        assert "1 of 3 ranks are too few" in await finish(processes[0])


async def test_newcomers_are_admitted_while_rank_zeros_loop_is_blocked(port):
    source = """
        async def main():
            async with aiocoll.join() if RANK == 9 else aiocoll.init() as group:
                if RANK != 9:
                    while not await group.agree(await group.store._client.queue()):
                        pass
                    admitting = asyncio.create_task(group.admit())
                    await asyncio.sleep(0)
                    if RANK == 0:
                        sys.stdin.readline()
                    group = await admitting
                print(group.size)
                await group.barrier()
        asyncio.run(main())
    """
    async with scripts(source, 2, port, ranks=[0, 1, 9]) as (blocked, *others):
        assert [await line(process) for process in others] == ["3"] * 2
        blocked.stdin.write(b"\n")
        assert [await finish(process) for process in (blocked, *others)] == ["3\n", "", ""]


async def test_a_newcomer_with_a_shorter_peer_timeout_does_not_cost_a_busy_member_its_place(port):
    source = """
        import ctypes
        real = aiocoll._runtime.successor.form

        def form(*args, **options):
            ctypes.PyDLL(None).sleep(3 * (RANK == 2))  # holds the GIL, while the others open the new group
            return real(*args, **options)

        aiocoll._runtime.successor.form = form

        async def main():
            async with aiocoll.join(peer_timeout=0.8) if RANK == 9 else aiocoll.init() as group:
                while group.size == 3:
                    group = await group.admit()
                print(await group.all_gather_object(RANK))
        asyncio.run(main())
    """
    async with scripts(source, 3, port, ranks=[0, 1, 2, 9]) as processes:
        assert [await finish(process) for process in processes] == ["[0, 1, 2, 9]\n"] * 4
