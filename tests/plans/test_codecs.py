"""A plan can narrow what it sends, as docs/internals/contributing.md says, with no change to the engine."""

import ml_dtypes
import numpy as np
import pytest

from aiocoll._engine import Buffer
from aiocoll._plans import tuning
from aiocoll._plans.plan import Reduce, Send, Span, schedule
from aiocoll.testing import run_in_loop

NANS = np.array([0x7FFF_FFFF, 0xFFFF_FFFF, 0x7F80_0001, 0x7FC0_0000], "uint32").view("float32")


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("narrow", [np.float16, ml_dtypes.bfloat16])
async def test_floats_sent_in_a_codec_take_half_the_bytes_and_keep_their_nans(monkeypatch, narrow, transport):
    def swap(rank, hosts, count, itemsize, codec):
        window = Span(Buffer.WINDOW, 0, count, encoded=True)
        encode, decode = Reduce(window, (Span(Buffer.IN, 0, count),)), Reduce(Span(Buffer.OUT, 0, count), (1 - rank,))
        plan = [[encode], [Send((1 - rank,), window), decode]]
        return tuning.Choice("swap", schedule(plan, 1000, 1), np.dtype(narrow).name)

    def values(rank):
        return np.random.default_rng(rank).normal(size=5001).astype("float32")

    async def rank(group):
        x = await group.all_reduce(np.concatenate([NANS, values(group.rank)]))
        assert np.isnan(x[:4]).all()
        assert np.array_equal(x[4:], values(1 - group.rank).astype(narrow).astype("float32"))
        assert group.stats()["bytes_sent_shm"] + group.stats()["bytes_sent_tcp"] == x.nbytes // 2

    monkeypatch.setattr(tuning, "all_reduce", swap)
    await run_in_loop(rank, 2, transport=transport)
