"""Hosts that all live, on a network that fails. `-m slow` runs fifty trials of a reset and of a cut."""

import asyncio
import json

import hosts as namespaces
import pytest
from processes import finish, line, scripts

pytestmark = pytest.mark.skipif(not namespaces.available(), reason="network namespaces need root and iproute2")

TRIALS = [*range(2), *(pytest.param(trial, marks=pytest.mark.slow) for trial in range(2, 50))]
SURVIVOR = """
    import json, logging
    logging.disable(logging.ERROR)

    async def main():
        async with aiocoll.init(peer_timeout={peer_timeout}) as group:
            errors, x = [], np.zeros({length})
            await group.all_reduce(x)
            print("ready")
            while True:
                try:
                    while not errors:
                        await group.all_reduce(x)
                    if await group.agree((ranks := await group.all_gather_object(RANK))):
                        return print(json.dumps([ranks, errors]))
                except aiocoll.GroupError as error:
                    errors.append([type(error).__name__, getattr(error, "ranks", None), str(error)])
                try:
                    group = await group.recover()
                except aiocoll.PeerLostError as error:
                    return print(json.dumps([None, [*errors, [None, error.ranks, str(error)]]]))
    asyncio.run(main())
"""


def across(hosts, source, places, **options):
    env = {"MASTER_ADDR": hosts.address(0), "AIOCOLL_TOKEN": "secret", **options}
    return scripts(source, len(places), 29500, wrap=lambda rank, *command: hosts.command(places[rank], *command), **env)


async def outcomes(places, fault, peer_timeout=1, length=1):
    """For each rank: who is in its last group, if it has one, and the errors that it had."""
    source = SURVIVOR.format(peer_timeout=peer_timeout, length=length)
    with namespaces.Hosts(max(places) + 1) as hosts:
        async with across(hosts, source, places) as ranks:
            assert [await line(rank) for rank in ranks] == ["ready"] * len(places)
            fault(hosts)
            found = [json.loads(await finish(rank)) for rank in ranks]
    assert "dead" not in str(found)
    return zip(*found, strict=True)


@pytest.mark.parametrize("trial", TRIALS)
async def test_resetting_all_of_a_hosts_connections_loses_no_rank(trial):
    if not namespaces.can_reset():
        pytest.skip("this kernel cannot reset connections")
    size = (4, 8)[trial % 2]
    victim, length = -(1 + trial // 2) % size, (1, 1 << 18)[trial % 3 == 1]
    groups, errors = await outcomes(range(size), lambda hosts: hosts.reset(victim), 30, length)
    assert groups == (list(range(size)),) * size
    for (kind, lost, text), *_ in errors:
        assert (kind, lost) == ("PeerLostError", []) and "the link between" in text and f"rank {victim} (host" in text


@pytest.mark.parametrize("trial", TRIALS)
async def test_of_two_ranks_that_cannot_reach_each_other_one_leaves(trial):
    pair = [(1, 2), (0, 3), (0, 1), (2, 3), (0, 2), (1, 3)][trial % 6]
    groups, errors = await outcomes(range(4), lambda hosts: hosts.cut_between(*pair, one_way=trial % 4 == 1))
    (leaver,) = (rank for rank in range(4) if groups[rank] is None)
    rest = [rank for rank in range(4) if rank != leaver]
    assert leaver in pair and [groups[rank] for rank in rest] == [rest] * 3
    for (kind, lost, text), *_ in errors:
        assert (kind, lost) == ("PeerLostError", [leaver])
        assert f"the link between rank {pair[0]} (host " in text and f" and rank {pair[1]} (host " in text
    assert f"rank {leaver} was left out" in errors[leaver][-1][2]


@pytest.mark.parametrize("victim", [0, 3])
async def test_a_rank_that_reaches_nobody_is_the_one_that_leaves(victim):
    groups, errors = await outcomes(range(4), lambda hosts: hosts.cut(victim))
    rest = [rank for rank in range(4) if rank != victim]
    assert list(groups) == [None if rank == victim else rest for rank in range(4)]
    assert "1 of 4 ranks are too few" in errors[victim][-1][2]


async def test_the_rank_with_the_most_bad_links_leaves_even_if_it_leads():
    groups, _ = await outcomes([0, 1, 1, 2], lambda hosts: hosts.cut_between(0, 1))
    assert groups == (None, *[[1, 2, 3]] * 3)


async def test_a_rank_that_comes_back_over_its_bad_link_is_not_let_in_until_that_is_mended():
    source = """
        aiocoll._rendezvous.join_queue.RETRY_AFTER = 0.1

        async def main():
            async with aiocoll.join() if RANK == 2 else aiocoll.init() as group:
                while group.size < 3:
                    group = await group.admit()
                print(await group.all_gather_object(RANK))
        asyncio.run(main())
    """
    with namespaces.Hosts(3) as hosts:
        hosts.cut_between(1, 2)
        async with across(hosts, source, range(3), WORLD_SIZE="2") as ranks:
            assert f"cannot reach the member at {hosts.address(1)}:" in await line(ranks[0])
            hosts.mend_between(1, 2)
            for output in await asyncio.gather(*map(finish, ranks)):
                assert output.endswith("[0, 1, 2]\n")


async def test_init_names_two_ranks_that_cannot_reach_each_other():
    source = """
        try:
            asyncio.run(aiocoll.init(timeout=5))
        except aiocoll.InitTimeoutError as error:
            print(error.missing)
    """
    with namespaces.Hosts(3) as hosts:
        hosts.cut_between(1, 2)
        async with across(hosts, source, range(3)) as ranks:
            outputs = await asyncio.gather(*(rank.stdout.read() for rank in ranks))
    assert b"[2]\n" in outputs[1:] or b"[1]\n" in outputs[1:]


STEPS = """
    async def main():
        async with aiocoll.init(peer_timeout=4) as group:
            await group.barrier()
            print("ready")
            sys.stdin.readline()
            try:
                total = await group.all_reduce(np.array(1))
                await group.barrier()
                print(total)
            except aiocoll.PeerLostError as error:
                print(error.ranks, (await group.recover()).size, error)
    asyncio.run(main())
"""


async def test_an_outage_in_which_the_channels_are_dialled_again_breaks_nothing():
    with namespaces.Hosts(3) as hosts:
        async with across(hosts, STEPS, range(3)) as ranks:
            assert [await line(rank) for rank in ranks] == ["ready"] * 3
            hosts.cut(1)
            await asyncio.sleep(2.5)  # the fault itself: past the 2.4 s after which a peer is quiet
            hosts.mend(1)
            for rank in ranks:
                rank.stdin.write(b"\n")
            assert [await finish(rank) for rank in ranks] == ["3\n"] * 3


async def test_connections_that_a_nat_forgets_cost_no_rank():
    with namespaces.Hosts(2) as hosts:
        async with across(hosts, STEPS, range(2)) as ranks:
            assert [await line(rank) for rank in ranks] == ["ready"] * 2
            hosts.forget_connections(1)
            for rank in ranks:
                rank.stdin.write(b"\n")
            for rank in ranks:
                assert (await finish(rank)).splitlines()[-1].startswith("[] 2 rank")


async def test_a_host_that_can_open_no_more_connections_leaves():
    source = """
        async def main():
            async with aiocoll.init(peer_timeout=1) as group:
                print("ready")
                sys.stdin.readline()
                try:
                    await asyncio.gather(group.all_to_all(np.zeros(3)), group.wait_broken())
                except aiocoll.PeerLostError:
                    pass
                try:
                    print(await (await group.recover()).all_gather_object(RANK))
                except aiocoll.PeerLostError:
                    print("left")
        asyncio.run(main())
    """
    with namespaces.Hosts(3) as hosts:
        async with across(hosts, source, range(3)) as ranks:
            assert [await line(rank) for rank in ranks] == ["ready"] * 3
            hosts.bar_new_connections(1)
            for rank in ranks:
                rank.stdin.write(b"\n")
            assert [(await finish(rank)).splitlines()[-1] for rank in ranks] == ["[0, 2]", "left", "[0, 2]"]


async def test_what_a_rank_sent_before_it_closed_waits_out_an_outage():
    source = """
        async def main():
            async with aiocoll.init() as group:
                await (group.send_object("opens the link", 0) if RANK == 1 else group.recv_object(1))
                print("ready")
                sys.stdin.readline()
                if RANK == 1:
                    await group.send(np.arange(3), 0)
                    print("sent")
                else:
                    print(await group.recv(np.zeros(3, int), 1))
        asyncio.run(main())
    """
    with namespaces.Hosts(2) as hosts:
        async with across(hosts, source, range(2)) as ranks:
            assert [await line(rank) for rank in ranks] == ["ready"] * 2
            hosts.cut(1)
            for rank in ranks:
                rank.stdin.write(b"\n")
            assert await line(ranks[1]) == "sent"
            await asyncio.sleep(2)  # the fault itself: longer than a broken group lingers
            hosts.mend(1)
            assert [await finish(rank) for rank in ranks] == ["[0 1 2]\n", ""]


async def test_sends_that_have_succeeded_cross_a_slow_link_though_their_rank_exits_without_closing():
    source = """
        async def main():
            global group
            group = await aiocoll.init()
            for number in range(15):
                x = np.full(60_000, number, np.uint8)
                if RANK:
                    await group.send(x, 0)
                else:
                    print(set((await group.recv(np.empty_like(x), 1)).tolist()))
        asyncio.run(main())
    """
    with namespaces.Hosts(2) as hosts:
        hosts.slow_down(1, "2mbit")
        async with across(hosts, source, [0, 1]) as (receiver, sender):
            await finish(sender)
            assert (await finish(receiver)).split() == [str({number}) for number in range(15)]
