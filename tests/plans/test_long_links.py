"""Real ranks that believe their links to be long."""

import asyncio
import itertools
from pathlib import Path

import hosts as namespaces
import numpy as np
import pytest
from conformance import check_every_call
from processes import finish, scripts

from aiocoll._runtime import connector
from aiocoll.testing import run_in_loop


@pytest.fixture
def measure(monkeypatch):
    """`measure(a, b)` has the ends of new connections find these latencies in turn."""

    def measure(*latencies):
        readings = itertools.cycle(latencies)
        monkeypatch.setattr(connector, "latency", lambda _: next(readings))

    return measure


@pytest.mark.parametrize("hosts", ["ab", "abcde", "aabbbcd"])
async def test_every_call_agrees_with_numpy(hosts, place, measure):
    place(hosts)
    measure(0.02)
    await run_in_loop(check_every_call, len(hosts))


@pytest.mark.parametrize("hosts", ["abcdef", "aabbccdde"])
async def test_no_measurement_changes_a_bit_of_any_result(hosts, place, measure):
    async def rank(group):
        results = []
        for dtype, length in itertools.product(("float32", "float16"), (90, 15_000, 25_000, 600_000)):
            x = np.random.default_rng(group.rank).uniform(0.5, 2, length).astype(dtype)
            for op in "sum", "avg", "prod":
                calls = group.all_reduce(x.copy(), op), group.reduce(x.copy(), 2, op), group.reduce_scatter(x, op)
                results += [hash((await call).tobytes()) for call in calls]
            results.append(hash((await group.all_reduce(x, compress="int8")).tobytes()))
        return results, group._local.latency, group.stats()["bytes_sent_tcp"]

    place(hosts)
    runs = []
    for readings in (0,), (2e-4,), (0.02,), (0, 0, 0, 0, 0, 0, 0, 1e-4, 0.5):
        measure(*readings)
        results, latencies, traffic = zip(*await run_in_loop(rank, len(hosts)), strict=True)
        assert len(set(latencies)) == 1
        runs.append((results, traffic))
    assert all(results == runs[0][0] for results, _ in runs)
    assert runs[0][1] != runs[2][1], "the routes were the same"


def sockets():
    """Other descriptors come and go, as while a file of shared memory is passed."""
    return sum(path.is_socket() for path in Path("/proc/self/fd").iterdir())


async def test_only_large_messages_spread_over_several_connections_and_all_stay_in_order(measure, transport):
    async def rank(group):
        peer, opened = 1 - group.rank, []
        for lengths in [1] * 20, np.random.default_rng(0).choice([1, 3000, 8000, 300_000], 60):
            sends = [group.send(np.full(length, number), peer) for number, length in enumerate(lengths)]
            for number, length in enumerate(lengths):
                assert (await group.recv(np.empty(length, int), peer) == number).all()
            for send in sends:
                await send
            await group.barrier()
            opened.append(sockets())
            await group.barrier()
        return opened[1] - opened[0]

    measure(0.02)
    assert await run_in_loop(rank, 2, transport=transport) == [0 if transport == "auto" else 2 * 3] * 2


@pytest.mark.skipif(not (namespaces.available() and Path("/dev/net/tun").exists()), reason="needs root and TUN devices")
async def test_the_latency_of_a_real_link_is_learned_and_passed_on_to_new_groups(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from wire import Network, Wire

    source = """
        async def main():
            async with aiocoll.init() as group:
                print(group._local.latency, (await group.dup())._local.latency)
        asyncio.run(main())
    """
    with Wire(2, Network(rate=1e8, latency=0.015)) as wire:
        env = {"MASTER_ADDR": wire.address(0), "AIOCOLL_TOKEN": "secret"}
        async with scripts(source, 2, 29500, wrap=wire.command, **env) as ranks:
            outputs = asyncio.gather(*map(finish, ranks))
            while not outputs.done():
                await asyncio.to_thread(wire.run, 0.1)
    (latency,) = {float(word) for output in outputs.result() for word in output.split()}
    assert latency >= 0.015
