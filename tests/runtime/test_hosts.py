import itertools
import json

import hosts as namespaces
import pytest
from processes import finish, line, scripts

pytestmark = pytest.mark.skipif(not namespaces.available(), reason="network namespaces need root and iproute2")

PORT = 29500  # each namespace has ports of its own
SIZE = 16 << 20


@pytest.fixture
def hosts():
    with namespaces.Hosts(2) as made:
        yield made


def across(hosts, source, places, **env):
    env = {"MASTER_ADDR": hosts.address(0), "AIOCOLL_TOKEN": "secret", **env}
    return scripts(source, len(places), PORT, wrap=lambda rank, *command: hosts.command(places[rank], *command), **env)


async def test_data_crosses_between_hosts_once(hosts):
    source = f"""
        from conformance import check_every_call

        async def main():
            async with aiocoll.init() as group:
                await check_every_call(group, lengths=(0, 5, 70_001), dtypes=["float32"], ops=["sum"])
                x = np.ones(({SIZE} // 20 + 1) * 5, "float32")
                calls = group.all_reduce, group.broadcast, group.reduce, group.reduce_scatter
                for call in *calls, lambda x: group.all_gather(x[: len(x) // 5]):
                    print("ready")
                    sys.stdin.readline()
                    await call(x)
                    await group.barrier()
                print("ready")
        asyncio.run(main())
    """
    async with across(hosts, source, [0, 0, 1, 1, 1]) as ranks:
        totals = []
        for _ in range(6):
            assert [await line(rank) for rank in ranks] == ["ready"] * 5
            totals.append(hosts.bytes_sent(0) + hosts.bytes_sent(1))
            for rank in ranks:
                rank.stdin.write(b"\n")
        for rank in ranks:
            await finish(rank)
    crossed = [(after - before) / SIZE for before, after in itertools.pairwise(totals)]
    print("arrays that crossed:", crossed)
    for arrays, least in zip(crossed, [2, 1, 1, 1, 1], strict=True):
        assert least <= arrays < 1.05 * least


async def test_only_the_majority_of_a_partition_goes_on(hosts):
    source = """
        import json

        async def main():
            async with aiocoll.init(peer_timeout=1) as group:
                print("ready")
                error = await group.wait_broken()
                try:
                    group = await group.recover()
                    print(json.dumps([type(error).__name__, await group.all_gather_object(RANK)]))
                except aiocoll.PeerLostError as refusal:
                    print(json.dumps([type(error).__name__, refusal.ranks]))
        asyncio.run(main())
    """
    async with across(hosts, source, [0, 0, 1, 1, 1]) as ranks:
        assert [await line(rank) for rank in ranks] == ["ready"] * 5
        hosts.cut(0)
        outputs = [json.loads((await finish(rank)).splitlines()[-1]) for rank in ranks]
    assert outputs == [["PeerLostError", [2, 3, 4]]] * 5


async def test_a_host_name_that_resolves_to_loopback_on_its_own_host(hosts, tmp_path):
    for host, address in enumerate(["127.0.1.1", hosts.address(0)]):
        (tmp_path / str(host)).write_text(f"127.0.0.1 localhost\n{address} first\n")

    def wrap(rank, *command):
        mount = f'mount --bind {tmp_path / str(rank // 2)} /etc/hosts && exec "$@"'
        return hosts.command(rank // 2, "sh", "-c", mount, "sh", *command)

    source = """
        async def main():
            async with aiocoll.init(timeout=60) as group, await group.new_group([2, 1, 0]) as turned:
                print(await turned.all_reduce(np.array(RANK)))
        asyncio.run(main())
    """
    async with scripts(source, 3, PORT, wrap=wrap, MASTER_ADDR="first", AIOCOLL_TOKEN="secret") as ranks:
        assert [await finish(rank) for rank in ranks] == ["3\n"] * 3


async def test_a_tiny_dev_shm_does_not_matter(port):
    def wrap(rank, *command):
        return "unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=4k none /dev/shm && exec "$@"', "sh", *command

    source = """
        async def main():
            async with aiocoll.init() as group:
                print((await group.all_reduce(np.ones(1 << 22))).sum() / (1 << 22), group.stats()["bytes_sent_tcp"])
        asyncio.run(main())
    """
    async with scripts(source, 2, port, wrap=wrap) as ranks:
        assert [await finish(rank) for rank in ranks] == ["2.0 0\n"] * 2
