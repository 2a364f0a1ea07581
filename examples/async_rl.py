"""Asynchronous reinforcement learning: a trainer learns to balance a pole from whichever worker has a rollout ready.

    aiocoll run -n 4 --max-restarts 9 examples/async_rl.py --updates 100000
    curl 'localhost:PORT/act?observation=0,0,0.1,0'     # each worker prints its port and its pid

Kill a worker, stop it, or send it SIGTERM. Workers do not vote, so the trainer goes on even if all of them die.
Rollouts and weights are messages between two ranks, which need no third: a frozen worker delays no other. The job's
steps only let ranks come and go, and tell them when to end.
"""

import argparse
import asyncio
import os
import signal

import numpy as np
from aiohttp import web

import aiocoll

EPISODES, LONGEST, RATE, DISCOUNT = 16, 200, 0.5, 0.98
SCALE = np.array([2.4, 2.0, 0.21, 2.0])  # of the cart's place and speed, and the pole's


def odds_of_right(weights: np.ndarray, observations: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(observations / SCALE @ weights / 2)) / 2


def play(policy: dict) -> dict:
    """Some episodes at once, with the cart and pole of Barto, Sutton and Anderson (1983)."""
    random, frames = np.random.default_rng(), []
    now, upright = random.uniform(-0.05, 0.05, (EPISODES, 4)), np.ones(EPISODES, bool)
    while upright.any() and len(frames) < LONGEST:
        odds = odds_of_right(policy["weights"], now)
        right = random.random(EPISODES) < odds
        frames.append((now, right, upright))
        _, speed, angle, spin = now.T
        push = (np.where(right, 10, -10) + 0.05 * spin**2 * np.sin(angle)) / 1.1
        turn = (9.8 * np.sin(angle) - push * np.cos(angle)) / (2 / 3 - np.cos(angle) ** 2 / 22)
        now = now + 0.02 * upright[:, None] * np.stack([speed, push - turn * np.cos(angle) / 22, spin, turn], 1)
        upright = (abs(now[:, ::2]) < SCALE[::2]).all(1)
    observations, actions, rewards = map(np.stack, zip(*frames, strict=True))
    return {"observations": observations, "actions": actions, "rewards": rewards, "policy": policy}


class Trainer:
    def __init__(self) -> None:
        self.policy = {"version": 0, "weights": np.zeros(4)}  # replaced, never changed: a send may still be reading it

    async def run(self, group: aiocoll.Group) -> None:
        async with asyncio.TaskGroup() as tasks:
            for worker in range(1, group.size):
                tasks.create_task(self.push(group, worker))
            while True:  # a task for each rollout, since a worker may freeze half way through sending one
                tasks.create_task(self.learn_from(group, await group.probe(timeout=None)))

    async def push(self, group: aiocoll.Group, worker: int) -> None:
        await group.send_state(self.policy, worker)

    async def learn_from(self, group: aiocoll.Group, worker: int) -> None:
        """REINFORCE, with the gradient of the policy that played, which may be a few versions old."""
        rollout = await group.recv_state(worker)
        observations, rewards = rollout["observations"], rollout["rewards"]
        lengths = rewards.sum(0)
        returns = 1 - DISCOUNT ** np.maximum(lengths - np.arange(len(rewards))[:, None], 0)
        surprise = rollout["actions"] - odds_of_right(rollout["policy"]["weights"], observations)
        credit = rewards * surprise * (returns - returns.mean(1, keepdims=True))
        gradient = np.tensordot(credit, observations / SCALE) / EPISODES
        self.policy = {"version": self.policy["version"] + 1, "weights": self.policy["weights"] + RATE * gradient}
        if self.policy["version"] % 100 == 0:
            print(f"update {self.policy['version']}: the pole stays up for {lengths.mean():.0f} of {LONGEST} frames")
        await self.push(group, worker)


class Worker:
    def __init__(self) -> None:
        self.policy = {"version": 0, "weights": np.zeros(4)}

    async def run(self, group: aiocoll.Group) -> None:
        while True:
            self.policy = await group.recv_state(0)
            await group.send_state(await asyncio.to_thread(play, self.policy), 0)

    async def act(self, request: web.Request) -> web.Response:
        try:
            observation = np.array(request.query["observation"].replace(",", " ").split(), float).reshape(4)
            odds = odds_of_right(self.policy["weights"], np.asarray_chkfinite(observation))
        except (KeyError, ValueError):
            return web.json_response({"error": "observation must be 4 numbers"}, status=400)
        return web.json_response({"push": "right" if odds > 0.5 else "left", "version": self.policy["version"]})


async def work_in(group: aiocoll.Group, role: Trainer | Worker) -> None:
    try:
        await role.run(group)
    except* aiocoll.GroupError:
        pass  # the job's loop starts it again, in the next group


async def main(args: argparse.Namespace) -> None:
    role = Trainer() if os.environ.get("RANK") == "0" else Worker()
    if isinstance(role, Worker):
        app = web.Application()
        app.add_routes([web.get("/act", role.act)])
        await (server := web.AppRunner(app, access_log=None)).setup()
        await web.TCPSite(server, "127.0.0.1", 0).start()
        print(f"pid {os.getpid()} serves on port {server.addresses[0][1]}")

    joining = aiocoll.elastic({}, voting=isinstance(role, Trainer), peer_timeout=args.peer_timeout)
    async with joining as job, asyncio.TaskGroup() as tasks:
        signal.signal(signal.SIGTERM, lambda *_: job.leave())
        current, task = job.group, tasks.create_task(work_in(job.group, role))
        async for step in job.steps():
            if job.group is not current:
                task.cancel()
                current, task = job.group, tasks.create_task(work_in(job.group, role))
            async with step as group:
                await asyncio.sleep(0.1)
                finished = await group.broadcast_object(role.policy["version"] >= args.updates)
            if step.committed and finished:
                break
        task.cancel()


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--updates", type=int, default=1000)
parser.add_argument("--peer-timeout", type=float, default=30, help="seconds after which a frozen worker is left out")
aiocoll.run(main(parser.parse_args()))
