"""What each rank of compare.py does."""

import numpy as np
from contenders import enter

PERIOD = 251  # a prime, so that a block in the wrong place shows


async def measure(name: str, collectives: list[str], sizes: list[int], seconds: float) -> list[list[float]]:
    """This rank's batches, for each collective and within it each size. Every case is checked first."""
    found = []
    async with enter(name) as we:
        rank, size, most = we.rank, we.size, max(max(sizes) // 4, we.size)
        ramp = np.tile(np.arange(PERIOD, dtype=np.float32), most // PERIOD + 1)
        source, target = np.empty(most, np.float32), np.empty(most, np.float32)
        for collective in collectives:
            for nbytes in sizes:
                in_place = collective in ("all_reduce", "broadcast")
                blocks = 1 if in_place else size
                count = max(1, nbytes // 4 // blocks)
                x = source[: count if collective == "all_gather" else count * blocks]
                out = x if in_place else target[: count if collective == "reduce_scatter" else count * blocks]
                out[:] = -1
                np.add(ramp[: x.size], rank, out=x)
                call = we.bind(collective, x, out)
                await we.repeat(call)
                start = rank * count if collective in ("reduce_scatter", "all_to_all") else 0
                for origin, block in enumerate(out.reshape(-1, count)):
                    # Undoing the arithmetic in place spares large temporaries, whose page faults would take longest.
                    block -= sum(range(size)) if "reduce" in collective else origin
                    block /= size if "reduce" in collective else 1
                    if not np.array_equal(block, ramp[start : start + count]):
                        raise RuntimeError(f"{name} gave a wrong result for {collective} of {nbytes} bytes")
                x[:] = 0  # sums in place would overflow
                found.append(await we.batches(call, seconds))
    return found
