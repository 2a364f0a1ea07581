import asyncio

import numpy as np


class Trainer:
    """A state of which a few elements change in each step, by a unit in their last place."""

    def __init__(self, size=1 << 18, seed=0):
        self.random = np.random.default_rng(seed)
        self.state = {
            "w": self.random.standard_normal((size // 64, 64), np.float32),
            "layers": [self.random.standard_normal(37).astype(np.float16), np.arange(5)],
        }
        self.size = self.state["w"].nbytes

    def step(self, share=0.005):
        bits = self.state["w"].view(np.int32)
        bits += self.random.random(bits.shape) < share
        return self.state

    def blank(self):
        return {"w": np.zeros_like(self.state["w"]), "layers": list(map(np.zeros_like, self.state["layers"]))}

    def is_in(self, state):
        pairs = zip([self.state["w"], *self.state["layers"]], [state["w"], *state["layers"]], strict=True)
        return all(own.tobytes() == other.tobytes() for own, other in pairs)


async def apply_until(updates, version):
    async with asyncio.timeout(60):
        async for update in updates:
            update.apply()
            if update.version >= version:
                return update


async def deliver(publisher, state, *subscriptions, **options):
    """Publish, have each apply it, and return the bytes that the publisher sent for that."""
    before = publisher.stats()["bytes_sent"]
    version = await publisher.publish(state, **options)
    for updates in subscriptions:
        assert (await apply_until(updates, version)).version == version
    return publisher.stats()["bytes_sent"] - before
