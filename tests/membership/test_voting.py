"""Ranks with voting=False take part in every call, but in no quorum."""

import asyncio

import pytest
from processes import finish, line, scripts

import aiocoll
from aiocoll._engine import Contact
from aiocoll._engine.events import ContactChanged, Reported
from aiocoll._membership import events
from aiocoll._membership.electorate import Electorate
from aiocoll._membership.machine import Membership

SOURCE = """
    async def main():
        async with aiocoll.init(voting=RANK < 2) as group:
            print(await group.agree(RANK != 3), await group.all_gather_object(RANK))
            await asyncio.to_thread(sys.stdin.readline)
            try:
                print(await (await group.recover()).all_gather_object(RANK))
            except aiocoll.PeerLostError as error:
                print(error)
    asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("killed", "said"),
    [
        ([2, 3, 4], "[0, 1]"),
        ([0], "[1, 2, 3, 4]"),
        ([0, 1], "only ranks with no vote are left"),
    ],
)
async def test_only_voters_make_a_quorum(killed, said, port):
    async with scripts(SOURCE, 5, port) as processes:
        assert [await line(process) for process in processes] == ["False [0, 1, 2, 3, 4]"] * 5
        for rank in killed:
            processes[rank].kill()
            await processes[rank].wait()
        survivors = [process for rank, process in enumerate(processes) if rank not in killed]
        for process in survivors:
            process.stdin.write(b"\n")
        for process in survivors:
            assert said in await finish(process)


async def test_newcomers_need_not_vote_either(port):
    address = f"tcp://127.0.0.1:{port}"
    async with aiocoll.init(address, rank=0, world_size=1) as first:
        workers = asyncio.gather(*(aiocoll.join(address, voting=False) for _ in range(2)))
        group = await first.recover(min_size=3)
        await asyncio.gather(*(worker.close() for worker in await workers))
        assert (await group.recover()).size == 1


async def test_a_call_on_a_group_that_admit_has_replaced_is_a_group_error_too(port):
    address = f"tcp://127.0.0.1:{port}"
    async with aiocoll.init(address, rank=0, world_size=1) as first:
        newcomer = asyncio.ensure_future(aiocoll.join(address))
        while await first.admit() is first:
            pass
        with pytest.raises(aiocoll.GroupError, match="replaced") as caught:
            first.probe()
        assert isinstance(caught.value, RuntimeError)
        await (await newcomer).close()


@pytest.mark.parametrize(("nonvoters", "gone"), [([], {1}), ([2, 3, 4, 5], {2, 3, 4})])
def test_workers_that_cannot_hear_a_voter_leave_in_its_place(nonvoters, gone):
    machine = Membership(0, 6, 6, Electorate(6, nonvoters))
    for worker in 2, 3, 4:
        machine.handle(Reported(worker, {1}, {}))
    for _ in range(10):
        machine.handle(events.Tick())
    assert machine.gone.keys() == gone


@pytest.mark.parametrize(("nonvoters", "gone"), [([], {1}), ([2, 3, 4, 5], set())])
def test_workers_cannot_outvote_a_voter(nonvoters, gone):
    machine = Membership(5, 6, 6, Electorate(6, nonvoters))
    machine.handle(ContactChanged(1, Contact.SILENT))
    for worker in 2, 3, 4:
        machine.handle(Reported(worker, {1}, {}))
    assert machine.gone.keys() == gone
