"""A rank that fails by itself while a group forms tells the others at once. No timeout is set, so silence hangs."""

import ast

import pytest
from processes import finish, line, scripts

import aiocoll

FAILING = """
import contextlib, logging, resource
from aiocoll._runtime import connector, endpoint, forming, joining, runtime

logging.disable(logging.ERROR)
hoard = []

def leave_descriptors(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    with contextlib.suppress(OSError):
        while True:
            hoard.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(count):
        os.close(hoard.pop())

def fail_when_forming(how):
    if how == "memory":
        def open_group(*_):
            raise MemoryError("no room")
        runtime.Runtime.open_group = open_group
    else:
        async def first_unreachable(_):
            leave_descriptors(how)

        joining._first_unreachable = first_unreachable
        if RANK == 0:  # which hosts the store, and dials every channel
            forming.Connector = lambda *args: leave_descriptors(how) or connector.Connector(*args)
        elif RANK < int(os.environ["WORLD_SIZE"]):  # before any channel can come
            endpoint.Endpoint.open = lambda *args: [real_open(*args), leave_descriptors(how)][0]

def mend():
    runtime.Runtime.open_group = real_open_group
    while hoard:
        os.close(hoard.pop())

real_open, real_open_group = endpoint.Endpoint.open, runtime.Runtime.open_group

async def report(call):
    try:
        await call
    except Exception as error:
        print((type(error).__name__, getattr(error, "rank", None), str(error)))
    mend()
"""
FAILURES = [0, 1, "memory"]  # descriptors left


async def check_reports(ranks, victim, how, own=None):
    cause = "no room" if how == "memory" else f"pid {ranks[victim].pid} on "
    for rank, process in enumerate(ranks):
        kind, blamed, text = ast.literal_eval(await finish(process))
        own = own or ("MemoryError" if how == "memory" else "OSError", None)
        assert (kind, blamed) == (own if rank == victim else ("AbortedError", victim)), text
        assert cause in text and (how == "memory" or "ran out of file descriptors" in text)


@pytest.mark.parametrize("victim", [0, 1, 2])
async def test_every_rank_hears_who_had_no_descriptor_for_a_link_and_can_recover(victim, transport, port):
    source = f"""{FAILING}
async def main():
    async with aiocoll.init(timeout=None, op_timeout=None) as world:
        await world.all_gather_object(None)
        if RANK == {victim}:
            leave_descriptors(0)
        group = await world.dup()  # which takes none
        await report(group.all_gather_object(None))
        await (await group.recover()).barrier()
asyncio.run(main())
"""
    async with scripts(source, 3, port, AIOCOLL_TRANSPORT=transport) as ranks:
        for process in ranks:
            kind, blamed, text = ast.literal_eval(await finish(process))
            assert (kind, blamed) == ("AbortedError", victim)
            assert f"pid {ranks[victim].pid} ran out of file descriptors" in text


@pytest.mark.parametrize("victim", [0, 1, 2])
async def test_every_rank_hears_who_failed_in_dup_and_can_recover(victim, transport, port, how="memory"):
    source = f"""{FAILING}
async def main():
    async with aiocoll.init(timeout=None) as world:
        if RANK == {victim}:
            fail_when_forming({how!r})
        await report(world.dup())
        await (await (await world.recover()).dup()).barrier()
asyncio.run(main())
"""
    async with scripts(source, 3, port, AIOCOLL_TRANSPORT=transport) as ranks:
        await check_reports(ranks, victim, how)


@pytest.mark.parametrize("how", FAILURES)
@pytest.mark.parametrize("victim", [0, 2])
async def test_every_rank_hears_who_failed_in_init(victim, how, port):
    source = f"""{FAILING}
if RANK == {victim}:
    fail_when_forming({how!r})
asyncio.run(report(aiocoll.init(timeout=None)))
"""
    async with scripts(source, 3, port) as ranks:
        await check_reports(ranks, victim, how)


@pytest.mark.parametrize("victim", [0, 2])
async def test_every_rank_hears_who_failed_in_recover_and_can_try_again(victim, port, how="memory"):
    source = f"""{FAILING}
async def main():
    async with aiocoll.init(timeout=None, peer_timeout=None) as world:
        await world.agree(True)
        if RANK == {victim}:
            fail_when_forming({how!r})
        await report(world.recover())
        await (await world.recover()).barrier()
asyncio.run(main())
"""
    async with scripts(source, 3, port) as ranks:
        await check_reports(ranks, victim, how, ("AbortedError", victim))


@pytest.mark.parametrize("how", [0, "memory"])
async def test_a_newcomer_that_fails_raises_and_the_members_go_on(how, port):
    source = f"""{FAILING}
async def main():
    if RANK == 2:
        fail_when_forming({how!r})
        return await report(aiocoll.join(timeout=None))
    async with aiocoll.init(timeout=None, peer_timeout=None) as world:
        while not await world.agree(RANK or await world.store._client.queue()):
            pass
        assert await world.admit() is world
        await world.barrier()
asyncio.run(main())
"""
    async with scripts(source, 2, port, ranks=range(3)) as (*members, newcomer):
        assert ast.literal_eval(await line(newcomer))[0] == ("MemoryError" if how == "memory" else "OSError")
        assert [await finish(member) for member in members] == ["", ""]


async def test_a_rank_that_cannot_hand_its_group_over_does_not_stay_in_it(port):
    source = f"""{FAILING}
aiocoll._api.work.CompletionQueue = lambda: os.open("/", os.O_WRONLY)
asyncio.run(report(aiocoll.init()))
signal.pause()
"""
    async with (
        scripts(source, 2, port, ranks=[1]),
        aiocoll.init(f"tcp://127.0.0.1:{port}", rank=0, world_size=2) as group,
    ):
        with pytest.raises(aiocoll.AbortedError, match="rank 1 gave up: it raised IsADirectoryError"):
            await group.barrier(timeout=20)


async def test_every_rank_hears_of_one_that_cannot_listen(port, monkeypatch):
    source = """
        from aiocoll._rendezvous import meeting
        meeting.FAILURE_STAY = 100
        asyncio.run(aiocoll.init(timeout=None))
    """
    async with scripts(source, 2, port, ranks=[1], AIOCOLL_INTERFACE="nowhere0") as (other,):
        with pytest.raises(aiocoll.AbortedError, match=r"rank 1 gave up: .*AIOCOLL_INTERFACE='nowhere0'"):
            await aiocoll.init(f"tcp://127.0.0.1:{port}", rank=0, world_size=2, timeout=30)
        assert "ValueError" in await finish(other, 1)


async def test_init_raises_however_few_descriptors_are_left(port):
    for count in range(0, 26, 2):
        source = f"""{FAILING}
async def main():
    leave_descriptors({count})
    await report(aiocoll.init(timeout=2))
asyncio.run(main())
"""
        async with scripts(source, 1, port, AIOCOLL_TOKEN="secret") as (rank,):
            output = await finish(rank)
        assert output or count > 10
