"""Numbers, JAX's trees, prefix reductions, objects for each rank, and calls that find their own counts."""

import asyncio
import collections
import math

import numpy as np
import pytest
from conformance import UFUNCS, reduced, same, sample
from example_backend import StoreBackend
from processes import finish, scripts

import aiocoll
from aiocoll.testing import ranks, run_in_loop

LAYOUTS = ["a", "aa", "aaa", "abc", "aabbc"]


def exactly(value):
    return type(value), value


async def test_numbers_give_numbers():
    async def rank(group):
        rank = group.rank
        for _ in range(2):
            assert exactly(await group.all_reduce(rank + 0.5)) == exactly(4.5)
            assert exactly(await group.all_reduce(rank, " MAX")) == exactly(2)
            assert exactly(await group.all_reduce(rank, "avg")) == exactly(1.0)
            assert exactly(await group.all_reduce(rank == 1)) == exactly(1)
            assert exactly(await group.all_reduce(rank == 1, "min")) == exactly(False)
            assert exactly(await group.all_reduce(1j, "prod")) == exactly(-1j)
            assert exactly(await group.all_reduce(np.float32(rank))) == exactly(np.float32(3))
            assert exactly(await group.all_reduce(np.uint8(1 << rank), "bor")) == exactly(np.uint8(7))
            assert exactly(await group.reduce(rank + 1, 2)) == exactly(6 if rank == 2 else rank + 1)
            assert exactly(await group.broadcast(np.int16(rank), 1)) == exactly(np.int16(1))
            assert exactly(await group.broadcast(2.5 if rank == 2 else None, 2)) == exactly(2.5)
            assert exactly(await asyncio.to_thread(group.blocking.all_reduce, rank)) == exactly(3)

    await run_in_loop(rank, 3)


async def test_a_number_is_never_cut_to_fit_a_type():
    async def rank(group):
        assert exactly(await group.all_reduce([0, 0.5][group.rank])) == exactly(0.5)
        assert await group.all_reduce([np.int64(1), 0.5][group.rank]) == 1.5
        assert await group.all_reduce(2**63) == 2**64
        assert await group.all_reduce(np.int8(100)) == 200
        assert await group.all_reduce(np.float16(60_000)) == 120_000
        for op in "min", "max":
            for holder in 0, 1:
                assert math.isnan(await group.all_reduce(math.nan if group.rank == holder else 1.0, op))

    await run_in_loop(rank, 2)


async def test_lists_and_dicts_of_numbers_give_new_ones():
    Score = collections.namedtuple("Score", "right seen")

    async def rank(group):
        metrics = dict([("loss", 0.25), ("count", group.rank)][:: 1 if group.rank else -1])
        work, order = group.all_reduce(metrics), list(metrics)
        metrics["loss"] = 100
        assert await work == {"loss": 0.5, "count": 1} and list(work.result()) == order
        assert await group.all_reduce([1, 2.0, np.array(3)]) == [2, 4.0, 6]
        assert exactly(await group.all_reduce(collections.Counter("aab"))) == exactly(collections.Counter(a=4, b=2))
        assert exactly(await group.all_reduce(Score(group.rank, 5))) == exactly(Score(1, 10))
        assert await group.broadcast({"seed": group.rank}, 1) == {"seed": 1}

    await run_in_loop(rank, 2)


@pytest.mark.parametrize(
    ("other", "words"), [(np.ones(()), r"all_reduce\(float64\[\], op=sum\)"), ({"a": 1}, r"\{'a': number\}")]
)
async def test_a_number_matches_only_a_number(other, words):
    async with ranks(2) as (first, second):
        for error in await asyncio.gather(first.all_reduce(1.0), second.all_reduce(other), return_exceptions=True):
            assert isinstance(error, aiocoll.MismatchError)
            with pytest.raises(aiocoll.MismatchError, match=words) as caught:
                raise error
            assert "all_reduce(number, op=sum)" in str(caught.value)


async def test_jax_arrays_and_trees_give_new_ones():
    jax = pytest.importorskip("jax")
    State = collections.namedtuple("State", "weights step")

    async def rank(group):
        x = jax.numpy.arange(3, dtype="bfloat16") + group.rank
        tree = {"state": State([x, {"bias": x[:1]}], jax.numpy.asarray(1.0)), "none": None, "host": np.ones(1)}
        total = await group.all_reduce(tree)
        assert jax.tree.structure(total) == jax.tree.structure(tree) and total["state"].step.weak_type
        assert isinstance(weights := total["state"].weights[0], jax.Array) and weights.dtype == x.dtype
        assert (weights.tolist(), total["host"], tree["host"], x[0]) == ([1, 3, 5], 2, 1, group.rank)
        assert (await group.all_reduce(x, "avg")).tolist() == [0.5, 1.5, 2.5]
        assert (await group.reduce(x, 1)).tolist() == ([1, 3, 5] if group.rank else [0, 1, 2])
        assert (await group.exscan(x + 1)).tolist() == ([1, 2, 3] if group.rank else [0, 0, 0])
        copy = await group.broadcast({"deep": [x], "key": jax.random.key(group.rank), "step": group.rank}, 1)
        assert copy["deep"][0].tolist() == [1, 2, 3] and copy["key"] == jax.random.key(1)
        assert exactly(copy["step"]) == exactly(1)
        metrics = await group.all_reduce({"loss": x[1], "right": True, "seen": np.uint8(200)})
        assert metrics == {"loss": 3, "right": 2, "seen": 400}
        for leaf, words in (True, "not a number"), (jax.random.key(0), "random key"):
            with pytest.raises(TypeError, match=rf"x\['other'\] .*{words}"):
                group.all_reduce({"w": x, "other": leaf})
        mixed = await group.all_reduce({"w": jax.numpy.ones(2) if group.rank else np.ones(2, "float32")})
        assert mixed["w"].tolist() == [2, 2]
        gathered = await group.all_gather(x[: group.rank + 1], counts="auto")
        assert isinstance(gathered, jax.Array) and gathered.tolist() == [0, 1, 2]

    await run_in_loop(rank, 2)


async def test_a_jax_array_that_is_sharded_on_the_cpu_keeps_its_sharding(port):
    pytest.importorskip("jax")
    source = """
        import jax
        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "rows"), jax.sharding.PartitionSpec("rows"))

        async def main():
            async with aiocoll.init() as group:
                total = await group.all_reduce(jax.device_put(np.arange(4.0), sharding))
                assert total.sharding == sharding and total.tolist() == [0, 2, 4, 6]
        asyncio.run(main())
    """
    async with scripts(source, 2, port, JAX_NUM_CPU_DEVICES="2") as processes:
        for process in processes:
            await finish(process)


@pytest.mark.parametrize("hosts", LAYOUTS)
async def test_scans_agree_with_numpy(hosts, place):
    async def rank(group):
        for length in 0, 3, 300_001:
            for dtype, op in ("float32", "sum"), ("int64", "max"), ("float16", "sum"), ("float64", "avg"):
                inputs = [sample(rank, length, dtype) for rank in range(group.rank + 1)]
                x, out = inputs[-1].copy(), np.empty(length, dtype)
                assert await group.scan(x, op, out=out) is out and await group.scan(x, op) is x
                for result in x, out:
                    same(result, reduced(inputs, op), op)
                if op != "avg":
                    x = group.empty(length, dtype)
                    x[:] = inputs[-1]
                    nothing = np.full(length, 0 if op == "sum" else -(2**63), dtype)
                    same(await group.exscan(x, op), reduced([nothing, *inputs[:-1]], op))

    place(hosts)
    await run_in_loop(rank, len(hosts))


@pytest.mark.parametrize("length", [1, 100_000])
async def test_a_scan_of_narrow_floats_is_rounded_once(length):
    async def rank(group):
        return (await group.scan(np.full(length, [2048, 1, 1][group.rank], "float16")))[-1]

    assert await run_in_loop(rank, 3) == [2048, 2048, 2050]


async def test_exscan_gives_rank_0_the_identity():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    async with ranks(1) as (group,):
        for dtype in "bool", "int8", "uint16", ">i4", "float32", ml_dtypes.bfloat16, "complex64":
            x = np.array([0, 1, 5]).astype(dtype)
            for op in set(UFUNCS) - {"avg"}:
                try:
                    identity = await group.exscan(x.copy(), op)
                except TypeError:
                    continue
                assert np.array_equal(UFUNCS[op](identity, x), x) and len(set(identity.tolist())) == 1
        numbers = [await group.exscan(*each) for each in [(5,), (2.5,), (5, "prod"), (5, "min"), (np.int8(5), "max")]]
        assert list(map(exactly, numbers)) == list(map(exactly, [0, 0.0, 1, math.inf, np.int8(-128)]))
        with pytest.raises(ValueError, match="no op 'avg'"):
            group.exscan(np.ones(1), "avg")


async def test_scans_of_numbers_give_offsets():
    async def rank(group):
        return await group.exscan(10 + group.rank), await group.scan(10 + group.rank)

    assert await run_in_loop(rank, 3) == [(0, 10), (10, 21), (21, 33)]


@pytest.mark.parametrize("hosts", LAYOUTS)
async def test_each_rank_gets_its_own_object(hosts, place):
    def letter(sender, receiver):
        return (sender, receiver), np.arange(receiver).tolist(), bytes(400_000 * ((sender + receiver) % 3))

    async def rank(group):
        everyone, root = range(group.size), group.size - 1
        letters = [letter(group.rank, other) for other in everyone]
        for _ in range(2):
            assert await group.scatter_object(letters if group.rank == root else None, root) == letter(root, group.rank)
            assert await group.all_to_all_object(letters) == [letter(other, group.rank) for other in everyone]

    place(hosts)
    await run_in_loop(rank, len(hosts))


async def check_finding_counts(group, put=np.asarray):
    everyone = range(group.size)
    for scale, rest in (1, (2,)), (0, (2,)), (1, (0,)), (90_001, ()):
        blocks = [sample(rank, (scale * ((rank + 2) % 3), *rest), "float32") for rank in everyone]
        x = put(blocks[group.rank])
        # Each has its place in the order from its call, as any other does.
        works = group.all_gather(x, counts=" Auto"), group.gather(x, group.size - 1, counts="auto"), group.barrier()
        assert works[2].counts is None
        for work, result in zip(works[:2], await asyncio.gather(*works), strict=False):
            assert work.counts == list(map(len, blocks))
            if work is works[1] and group.rank != group.size - 1:
                assert result is None
            else:
                assert type(result) is type(x)
                same(np.asarray(result), np.concatenate(blocks))

        def block(src, dst, scale=scale, rest=rest):
            return sample(src, (scale * ((src + 2 * dst) % 4), *rest), "int64", str(dst))

        sent, received = (
            [block(group.rank, other) for other in everyone],
            [block(other, group.rank) for other in everyone],
        )
        work = group.all_to_all(put(np.concatenate(sent)), send_counts=list(map(len, sent)))
        same(np.asarray(await work), np.concatenate(received))
        assert work.counts == list(map(len, received))


@pytest.mark.parametrize("hosts", [*LAYOUTS, "abcdefgh"])
async def test_a_call_finds_its_counts(hosts, place):
    place(hosts)
    await run_in_loop(check_finding_counts, len(hosts))


async def test_so_it_does_for_tensors_and_beside_a_backend():
    await run_in_loop(check_finding_counts, 2, pytest.importorskip("torch").from_numpy, backend=StoreBackend)


async def test_ranks_that_find_their_counts_must_agree_on_the_rest():
    async with ranks(2) as groups:
        works = [group.all_gather(np.ones((2, 3 + group.rank)), counts="auto") for group in groups]
        for work in works:
            with pytest.raises(aiocoll.MismatchError, match=r"all_gather\(float64\[\*, 4\], counts=auto\)"):
                await work


async def test_bad_arguments_are_refused_at_the_call():
    async with ranks(2) as (group, _):
        for call, error, words in [
            (lambda: group.all_reduce(1.5, "band"), TypeError, "'band' is not defined for a float"),
            (lambda: group.all_reduce("1"), TypeError, "must be an array"),
            (lambda: group.all_reduce({"loss": 1.0, "score": None}), TypeError, r"x\['score'\] must be"),
            (
                lambda: group.all_reduce({"n": 1, "w": np.ones(2)}),
                TypeError,
                r"x\['n'\] must be an array, not a number",
            ),
            (lambda: group.all_to_all(np.ones(2), recv_counts="auto", out=np.ones(2)), ValueError, "takes no out"),
            (lambda: group.all_to_all(np.ones(3), send_counts=[1, 2], out=np.ones(4)), ValueError, "give recv_counts"),
            (lambda: group.broadcast(None), TypeError, "must be an array"),
            (lambda: group.scan([np.ones(1)]), TypeError, "one array"),
            (lambda: group.scatter_object([1]), ValueError, "each of the 2 ranks"),
            (lambda: group.all_to_all_object("ab"), TypeError, "must be a list"),
            (lambda: group.all_to_all_object([1, len]), TypeError, "builtin_function"),
            (lambda: group.all_gather(np.ones(1), counts="all"), ValueError, "auto"),
            (lambda: group.all_gather(np.ones(()), counts="auto"), ValueError, "0-d"),
            (lambda: group.all_gather(np.ones(1), counts="auto", out=np.ones(2)), ValueError, "takes no out"),
        ]:
            with pytest.raises(error, match=words):
                call()
        assert not group.stats()["calls_started"]
