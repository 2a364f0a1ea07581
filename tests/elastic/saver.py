"""A rank of checkpoint_chaos.py."""

import logging

import numpy as np
from elastic.forked import say

import aiocoll
from aiocoll._api.init import Entrance


def is_whole(step, state):
    return state["count"] == step and all((array == step).all() for array in state["arrays"])


async def save_every_step(folder):
    """Says None once it has met the others, and then each step that it is given, which has therefore been saved."""
    logging.disable(logging.ERROR)
    enter = Entrance.enter

    async def enter_and_tell(*arguments):
        entered = await enter(*arguments)
        say(None)
        return entered

    Entrance.enter = enter_and_tell
    state = {"count": 0, "arrays": [np.zeros(1 << 19) for _ in range(4)]}
    async with aiocoll.elastic(state, checkpoint=folder, checkpoint_every=1) as job:
        async for step in job.steps():
            assert is_whole(step.number, state)
            say(step.number)
            async with step:
                pass
            if step.committed:
                state["count"] += 1
                for array in state["arrays"]:
                    array += 1
