"""What each rank of compare.py does."""

import numpy as np
from contenders import Call, Contender, enter
from turns import requests

PERIOD = 251  # a prime, so that a block in the wrong place shows


async def take_turns(name: str, path: str) -> None:
    """A request with arguments readies that case. One without times a batch of it, in seconds a call."""
    async with enter(name) as we:
        for request, answer in requests(path):
            if request:
                collective, nbytes, seconds = request
                call = None  # frees the last case's arrays first
                call = await checked_call(we, name, collective, nbytes)
                answer(times := await we.fitting(call, seconds))
            else:
                await we.repeat(call)  # the others' turns have emptied the caches
                await we.mean()
                answer(await we.repeat(call, times))


async def checked_call(we: Contender, name: str, collective: str, nbytes: int) -> Call:
    rank, size, in_place = we.rank, we.size, collective in ("all_reduce", "broadcast")
    blocks = 1 if in_place else size
    count = max(1, nbytes // 4 // blocks)
    x = we.empty(count if collective == "all_gather" else count * blocks, np.float32)
    out = x if in_place else we.empty(count if collective == "reduce_scatter" else count * blocks, np.float32)
    ramp = np.resize(np.arange(PERIOD, dtype=np.uint8), count * blocks)
    call, start = we.bind(collective, x, out), rank * count * (collective in ("reduce_scatter", "all_to_all"))
    for root in 0, 1 % size:  # a first call takes another path than those that are timed
        out[:] = -1
        np.add(ramp[: x.size], np.float32(rank), out=x)
        await we.repeat(call)
        for origin, block in enumerate(out.reshape(-1, count)):
            # Undoing the arithmetic in place spares large temporaries, whose page faults would take longest.
            block -= sum(range(size)) if "reduce" in collective else root if collective == "broadcast" else origin
            block /= size if "reduce" in collective else 1
            if not np.array_equal(block, ramp[start : start + count]):
                raise RuntimeError(f"{name} gave a wrong result for {collective} of {nbytes} bytes")
    x[:] = 0  # sums in place would overflow
    return call
