"""The bytes between a structured array's fields may belong to other fields. No call writes them, or sends them."""

import asyncio

import numpy as np
import pytest

from aiocoll.testing import ranks, run_in_loop

POINT = np.dtype([("x", "f4"), ("y", "f4"), ("z", "f4")])
PADDED = np.dtype([("a", "u1"), ("b", ">i4")], align=True)
GAPPED = {
    "the first field": (POINT[["x"]], "111100000000"),
    "the middle field": (POINT[["y"]], "000011110000"),
    "two apart, reordered": (POINT[["z", "x"]], "111100001111"),
    "aligned": (PADDED, "10001111"),
    "nested": (np.dtype([("tag", "u1"), ("pairs", PADDED, 2)]), "1" + "10001111" * 2),
    "no field": (np.dtype({"names": [], "formats": [], "itemsize": 2}), "00"),
}


async def test_receiving_one_field_leaves_the_others_alone():
    async with ranks(2) as (sender, receiver):
        ours, theirs = np.full(3, 1, POINT), np.full(3, 2, POINT)
        await asyncio.gather(sender.send(theirs[["x"]], 1), receiver.recv(ours[["x"]], 0))
        assert ours.tolist() == [(2, 1, 1)] * 3


@pytest.mark.parametrize("shape", [(), (3,), (2, 35_001)], ids=str)
@pytest.mark.parametrize("kind", GAPPED)
async def test_no_call_writes_a_gap(kind, shape, transport):
    dtype, mask = GAPPED[kind][0], np.array([bit == "1" for bit in GAPPED[kind][1]])

    def noise(seed, *outer):
        return np.random.default_rng(seed).integers(0, 256, (*outer, *shape, dtype.itemsize), "uint8")

    def array(raw):
        return raw.view(dtype)[..., 0]

    async def rank(group):
        me, other = group.rank, 1 - group.rank
        one, two = [noise(rank) for rank in range(2)], [noise(rank, 2) for rank in range(2)]

        async def check(call, expected):
            for _ in range(2):  # a call that was seen before starts another way
                before = noise(9, *expected.shape[: expected.ndim - 1 - len(shape)])
                await call(array(raw := before.copy()))
                assert np.array_equal(raw, np.where(mask, expected, before))

        def swap(peer):
            return lambda out: asyncio.gather(group.send(array(one[me]), peer), group.recv(out, peer))

        def both(call):
            return lambda out: asyncio.gather(*(call(root, out) for root in range(2)))

        await check(swap(other), one[other])
        await check(swap(me), one[me])
        await check(both(lambda root, out: group.broadcast([array(one[me]) if root == me else out], root)), one[other])
        await check(both(lambda root, out: group.gather(array(one[me]), root, out=out)), np.stack(one))
        await check(lambda out: group.all_gather(array(one[me]), out=out), np.stack(one))
        await check(lambda out: group.all_gather(array(one[me]), out=out[::-1]), np.stack(one[::-1]))
        await check(lambda out: group.scatter(array(two[0]), out=out), two[0][me])
        await check(lambda out: group.all_to_all(array(two[me]), out=out), np.stack([each[me] for each in two]))
        await group.all_to_all(array(raw := two[me].copy()), out=array(raw))
        assert np.array_equal(raw, np.where(mask, np.stack([each[me] for each in two]), two[me]))

    await run_in_loop(rank, 2, transport=transport)


async def test_fields_that_a_view_leaves_out_are_not_sent():
    table = np.full(1000, 7, POINT)
    async with ranks(2, transport="tcp") as (sender, receiver):
        await asyncio.gather(sender.send(table[["y"]], 1), receiver.recv(np.zeros(1000, POINT)[["y"]], 0))
        assert sender.stats()["bytes_sent_tcp"] == 4000
        gathered = await asyncio.gather(sender.all_gather(table[["y"]]), receiver.all_gather(table[["y"]]))
        assert gathered[0].view(POINT).tolist() == [[(0, 7, 0)] * 1000] * 2
        await sender.send_object(table[["y"]], 1)
        assert (await receiver.recv_object(0)).view(POINT).tolist() == [(0, 7, 0)] * 1000
