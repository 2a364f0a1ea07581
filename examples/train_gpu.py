"""Data-parallel training with CuPy, a GPU for each rank. The last layer's gradient travels while the first is computed.

aiocoll run -n 2 examples/train_gpu.py
"""

import asyncio

import cupy as cp

import aiocoll

STEPS, BATCH, FEATURES, HIDDEN, RATE = 300, 512, 32, 128, 0.05


async def main() -> None:
    async with aiocoll.init() as group:
        # A launcher such as Ray shows each process one GPU; others show all of them to all.
        cp.cuda.Device(group.local_rank % cp.cuda.runtime.getDeviceCount()).use()
        random = cp.random.default_rng(group.rank)

        def normal(rows: int, columns: int) -> cp.ndarray:
            return random.standard_normal((rows, columns), dtype=cp.float32)

        teacher = await group.broadcast(normal(FEATURES, 1) / FEATURES**0.5)
        first, last = await group.broadcast([normal(FEATURES, HIDDEN) / FEATURES**0.5, normal(HIDDEN, 1) / HIDDEN])

        for step in range(STEPS + 1):
            x = normal(BATCH, FEATURES)
            hidden = cp.maximum(x @ first, 0)
            error = hidden @ last - cp.tanh(x @ teacher)
            # No synchronising: each call waits, on the GPU, for the kernels queued before it.
            last_gradient = group.all_reduce(hidden.T @ error / BATCH, "avg")
            first_gradient = group.all_reduce(x.T @ (error @ last.T * (hidden > 0)) / BATCH, "avg")
            for weights, gradient in zip(
                (last, first), await asyncio.gather(last_gradient, first_gradient), strict=True
            ):
                weights -= RATE * gradient
            if step % 50 == 0:
                loss = await group.all_reduce((error**2).mean(), "avg")
                if group.rank == 0:
                    print(f"step {step:3}: loss {float(loss):.4f}")


if __name__ == "__main__":
    aiocoll.run(main())
