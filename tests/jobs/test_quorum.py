"""A job goes on whenever no other side of it can, and never on two sides."""

import asyncio
import os
import signal
import textwrap

import pytest
from jobs.programs import COUNTER, all_end, all_reach

LOADING = textwrap.dedent(COUNTER).replace(
    'state, size = {"total": np.zeros(1)}, None',
    """
    class Fuse:
        def state_dict(self):
            return "RANK" in os.environ

        def load_state_dict(self, _):
            print("loading"), os.kill(os.getpid(), int(os.environ["SIGNAL"]))

    state, size = {"total": np.zeros(1), "fuse": Fuse()}, None""",
)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_a_newcomer_that_is_lost_while_it_loads_the_state_does_not_end_a_job_of_one(number, programs):
    member = await programs.start(LOADING, RANK=0, WORLD_SIZE=1)
    await all_reach(1, member)
    await (await programs.start(LOADING, SIGNAL=int(number))).until("loading")
    await member.until("left, so the group's size is 1")
    await all_end(programs, member)


@pytest.mark.parametrize("victims", [2, 3])
async def test_ranks_that_are_killed_together_are_replaced(victims, programs):
    launcher = await programs.aiocoll("run", "-n", 4, "--max-restarts", victims, programs.script(COUNTER))
    pids = [int((await launcher.until(r"with pid (\d+)"))[1]) for _ in range(4)]
    await all_reach(4, launcher)
    for number in signal.SIGSTOP, signal.SIGKILL:
        for pid in pids[:victims]:
            os.kill(pid, number)
    for _ in range(victims):
        assert int((await launcher.until(r"entered at step (\d+)"))[1]) > 0
    await all_end(programs, launcher)
    assert launcher.output.count("ended with 1 a step") == 4


async def across(programs, hosts, places, store, options="{}"):
    if store is not None:
        await programs.store(hosts.address(store), hosts.command(store))
    job = {"WORLD_SIZE": len(places), "MASTER_ADDR": hosts.address(store or 0), "OPTIONS": options}
    ranks = [await programs.start(on=hosts.command(host), RANK=rank, **job) for rank, host in enumerate(places)]
    await all_reach(len(places), *ranks)
    return ranks


async def fates(ranks):
    return [(await rank.until(r"size \d at|too few to go on"))[0] for rank in ranks]


@pytest.mark.parametrize("lost", [0, 1])
async def test_one_of_two_machines_goes_on_if_the_store_is_on_a_third(lost, programs, hosts):
    ranks = await across(programs, hosts, [0, 0, 1, 1], store=2)
    hosts.cut(lost)
    assert await fates(ranks) == ["too few to go on" if host == lost else "size 2 at" for host in (0, 0, 1, 1)]
    await all_end(programs, *ranks[2 - 2 * lost :][:2])


async def test_the_store_picks_one_of_two_halves_that_both_reach_it(programs, hosts):
    ranks = await across(programs, hosts, [0, 0, 1, 1], store=2)
    hosts.cut_between(0, 1)
    first, second, third, fourth = await fates(ranks)
    assert first == second != third == fourth


@pytest.mark.parametrize(("options", "fate"), [("{'min_size': 2}", "too few to go on"), ("{'quorum': 2}", "size 2 at")])
async def test_only_quorum_and_not_min_size_lets_both_halves_go_on(options, fate, programs, hosts):
    ranks = await across(programs, hosts, [0, 0, 1, 1], None, options)
    hosts.cut(0)
    assert await fates(ranks) == [fate] * 4


async def test_ranks_whose_launchers_saw_them_end_are_not_missed(programs, hosts):
    """Frozen first, they have unread data, so their connections are reset: to a peer, a firewall looks the same."""
    script, options = programs.script(COUNTER), {"OPTIONS": "{'peer_timeout': 30}"}
    command = "run", "--store", f"{hosts.address(0)}:29500", "--job", "a", "--min-nodes", 3, "--max-restarts", 1, script
    first, *others = [await programs.aiocoll(*command, on=hosts.command(host), **options) for host in range(3)]
    pids = [int((await launcher.until(r"with pid (\d+)"))[1]) for launcher in others]
    await all_reach(3, first)
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    while not all(hosts.has_unread_data(host, 2) for host in (1, 2)):
        await asyncio.sleep(0.05)
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    for launcher in others:
        assert int((await launcher.until(r"entered at step (\d+)"))[1]) > 0
    await all_end(programs, first, *others)
    assert "replacement" not in first.output


async def test_a_rank_that_wakes_after_the_others_have_gone_on_and_ended_does_not_go_on_alone(programs):
    """It has been sent a great many heartbeats, and must find its verdict behind them."""
    source = """
        from aiocoll._runtime import runtime
        runtime.BEATS_PER_TIMEOUT = 1500

        async def main():
            async with aiocoll.init(peer_timeout=3) as group:
                await group.agree(True)
                print("ready")
                await group.wait_broken()
                print("size", (await group.recover()).size)
        asyncio.run(main())
    """
    *others, sleeper = await programs.ranks(3, source)
    await sleeper.until("ready")
    sleeper.signal(signal.SIGSTOP)
    for rank in others:
        assert "size 2" in await rank.finish()
    sleeper.signal(signal.SIGCONT)
    assert "PeerLostError" in await sleeper.finish(1)
