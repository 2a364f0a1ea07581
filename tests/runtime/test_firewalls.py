"""Jobs between hosts that let in only the ports that they were told of."""

import asyncio
import importlib.util
import os
import shutil
import subprocess
import sys
import textwrap

import hosts as namespaces
import pytest
from processes import PRELUDE, finish, line, scripts

pytestmark = pytest.mark.skipif(
    not (namespaces.available() and shutil.which("nft")), reason="needs root, iproute2 and nftables"
)

STORE, PORTS = 29500, "29600-29602"  # below those that the kernel lends to outgoing connections
WORK = """
    from conformance import check_every_call

    async def main():
        async with aiocoll.init(timeout=float(os.environ.get("PATIENCE", 60))) as group:
            await check_every_call(await group.dup(), lengths=(5, 70_001), dtypes=["float32"], ops=["sum"])
            group = await group.recover()
            os.write(1, f"sum {await group.all_reduce(np.ones(1))}\\n".encode())
    asyncio.run(main())
"""


@pytest.fixture
def hosts():
    with namespaces.Hosts(3) as made:
        for host in range(3):
            made.allow_only(host, STORE, PORTS)
        yield made


def across(hosts, source, places, own=None, **env):
    """`own` has further variables for some of the hosts."""

    def wrap(rank, *command):
        return hosts.command(places[rank], "env", *(own or {}).get(places[rank], []), *command)

    env = {"MASTER_ADDR": hosts.address(0), "AIOCOLL_TOKEN": "secret", **env}
    return scripts(source, len(places), STORE, wrap=wrap, **env)


async def test_a_job_keeps_to_its_ports_as_it_loses_its_store_and_returns_to_it(hosts, encrypted):
    source = """
        async def main():
            if "BACK" in os.environ:
                async with aiocoll.serve_store(None, int(os.environ["MASTER_PORT"])), aiocoll.join() as group:
                    await group.store.barrier("again", group.rank, group.size)
                    return print(await group.all_reduce(np.ones(1)))
            async with aiocoll.init() as group:
                await group.all_reduce(np.ones(100_000))
                print("ready")
                await group.wait_broken()
                group = await group.recover()
                print("recovered")
                group = await group.recover(min_size=4)
                await group.store.barrier("again", group.rank, group.size)
                print(await group.all_reduce(np.ones(1)))
        asyncio.run(main())
    """
    async with across(hosts, source, [0, 1, 1, 2], AIOCOLL_PORTS=PORTS) as ranks:
        assert [await line(rank) for rank in ranks] == ["ready"] * 4
        ranks[0].kill()
        for rank in ranks[1:]:
            while await line(rank) != "recovered":
                assert not rank.stdout.at_eof()
        async with across(hosts, source, [0], AIOCOLL_PORTS=PORTS, BACK="1") as back:
            assert [(await finish(rank)).splitlines()[-1] for rank in (*ranks[1:], *back)] == ["[4.]"] * 4


async def test_without_ports_the_error_names_the_setting(hosts):
    async with across(hosts, WORK, [0, 1], PATIENCE="8") as ranks:
        for rank in ranks:
            assert "ports= (AIOCOLL_PORTS)" in await finish(rank, 1)


@pytest.mark.parametrize("hidden", [0, 1, 2])
async def test_a_rank_works_behind_one_forwarded_port(hosts, hidden):
    """As rank 0 it hosts the store there too."""
    inside = hosts.behind_nat(1, STORE, 29600)
    places = [0, 2]
    places.insert(hidden, inside)
    own = {inside: [f"AIOCOLL_ADVERTISE={hosts.address(1)}", "AIOCOLL_PORTS=29600"]}
    async with across(hosts, WORK, places, own, AIOCOLL_PORTS=PORTS, MASTER_ADDR=hosts.address(hidden == 0)) as ranks:
        assert [(await finish(rank)).splitlines()[-1] for rank in ranks] == ["sum [3.]"] * 3


async def test_without_advertise_the_error_names_the_setting(hosts):
    async with across(hosts, WORK, [0, hosts.behind_nat(1, 29600)], AIOCOLL_PORTS=PORTS, PATIENCE="8") as ranks:
        for rank in ranks:
            assert "advertise= (AIOCOLL_ADVERTISE)" in await finish(rank, 1)


async def test_hosts_that_advertise_the_same_port_are_told_so(hosts):
    async with across(hosts, WORK, [0, 1], AIOCOLL_PORTS=PORTS, AIOCOLL_ADVERTISE=hosts.address(0)) as ranks:
        for rank in ranks:
            assert "ranks 0 and 1 both say that they are reached at 10.99.0.1:29600" in await finish(rank, 1)


TORCH_WORK = """
    import torch, torch.distributed as dist, aiocoll.torch
    dist.init_process_group("aiocoll")
    dist.all_reduce(x := torch.ones(1), group=dist.new_group())
    os.write(1, f"sum {x.numpy()}\\n".encode())
    dist.destroy_process_group()
"""


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed")
@pytest.mark.parametrize("source", [WORK, TORCH_WORK], ids=["aiocoll", "torch"])
async def test_two_torchrun_nodes_obey_the_variables(hosts, source, tmp_path, encrypted):
    """Node 0 is behind NAT, and so are the store of its agent and ours."""
    (script := tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(source))
    env = os.environ | {"AIOCOLL_PORTS": PORTS, "PYTHONPATH": os.path.dirname(namespaces.__file__)}
    inside, public = hosts.behind_nat(1, STORE, PORTS), hosts.address(1)

    async def node(number, host, master, **own):
        options = f"--nnodes 2 --nproc-per-node 2 --node-rank {number} --master-addr {master} --master-port {STORE}"
        command = hosts.command(host, sys.executable, "-m", "torch.distributed.run", *options.split(), script)
        process = await asyncio.create_subprocess_exec(*command, env=env | own, stdout=subprocess.PIPE)
        try:
            return await finish(process)
        finally:
            if process.returncode is None:
                process.terminate()  # unlike a kill, this has it end its ranks
                await process.wait()

    outputs = await asyncio.gather(node(0, inside, "127.0.0.1", AIOCOLL_ADVERTISE=public), node(1, 2, public))
    assert outputs == ["sum [4.]\n" * 2] * 2
