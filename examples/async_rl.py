"""Asynchronous reinforcement learning: a trainer learns to balance a pole from whichever worker has a rollout ready.

    aiocoll run -n 4 --max-restarts 9 examples/async_rl.py --updates 100000
    curl 'localhost:PORT/act?observation=0,0,0.1,0'     # each worker prints its port and its pid

Kill a worker, stop it, or start another. Rollouts and weights are a pool's messages, so each concerns only the trainer
and one worker.
"""

import argparse
import asyncio
import contextlib
import os

import numpy as np
from aiohttp import web

import aiocoll

EPISODES, LONGEST, RATE, DISCOUNT, PATIENCE = 16, 200, 0.5, 0.98, 30
SCALE = np.array([2.4, 2.0, 0.21, 2.0])  # of the cart's place and speed, and the pole's
UNTRAINED = {"version": 0, "weights": np.zeros(4)}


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


def learn(policy: dict, rollout: dict) -> dict:
    """REINFORCE, with the gradient of the policy that played, which may be a few versions old."""
    observations, rewards = rollout["observations"], rollout["rewards"]
    lengths = rewards.sum(0)
    returns = 1 - DISCOUNT ** np.maximum(lengths - np.arange(len(rewards))[:, None], 0)
    surprise = rollout["actions"] - odds_of_right(rollout["policy"]["weights"], observations)
    credit = rewards * surprise * (returns - returns.mean(1, keepdims=True))
    gradient = np.tensordot(credit, observations / SCALE) / EPISODES
    if (version := policy["version"] + 1) % 100 == 0:
        print(f"update {version}: the pole stays up for {lengths.mean():.0f} of {LONGEST} frames")
    return {"version": version, "weights": policy["weights"] + RATE * gradient}  # a send may be reading the old one


async def train(pool: aiocoll.Pool, updates: int) -> None:
    async def reply(worker: aiocoll.Member, policy: dict | None) -> None:
        with contextlib.suppress(aiocoll.PeerLostError, TimeoutError):
            await pool.send(policy, worker, timeout=PATIENCE)

    async def dismiss(worker: aiocoll.Member) -> None:
        with contextlib.suppress(aiocoll.PeerLostError, TimeoutError):
            await pool.recv(worker, timeout=PATIENCE)
        await reply(worker, None)

    policy, replies = UNTRAINED, set()
    while policy["version"] < updates:
        worker, rollout = await pool.recv()
        policy = learn(policy, rollout)
        replies.add(task := asyncio.create_task(reply(worker, policy)))  # a frozen worker then delays no other
        task.add_done_callback(replies.discard)
    await asyncio.gather(*replies, *map(dismiss, pool.members("worker")))


class Worker:
    policy = UNTRAINED

    async def run(self, pool: aiocoll.Pool) -> None:
        while True:
            trainer = (await pool.wait_for("trainer", 1))[-1]  # the newest, if one has been replaced
            with contextlib.suppress(aiocoll.PeerLostError, TimeoutError):
                await pool.send(await asyncio.to_thread(play, self.policy), trainer)
                _, policy = await pool.recv(trainer, timeout=PATIENCE)
                if policy is None:
                    return
                self.policy = policy

    async def act(self, request: web.Request) -> web.Response:
        try:
            observation = np.array(request.query["observation"].replace(",", " ").split(), float).reshape(4)
            odds = odds_of_right(self.policy["weights"], np.asarray_chkfinite(observation))
        except (KeyError, ValueError):
            return web.json_response({"error": "observation must be 4 numbers"}, status=400)
        return web.json_response({"push": "right" if odds > 0.5 else "left", "version": self.policy["version"]})


async def main(args: argparse.Namespace) -> None:
    role = "trainer" if os.environ.get("RANK") == "0" else "worker"
    async with aiocoll.pool(role=role, peer_timeout=args.peer_timeout) as pool:
        if role == "trainer":
            await pool.wait_for("worker", int(os.environ["WORLD_SIZE"]) - 1)  # so that a short run uses them all
            return await train(pool, args.updates)
        worker, app = Worker(), web.Application()
        app.add_routes([web.get("/act", worker.act)])
        await (server := web.AppRunner(app, access_log=None)).setup()
        await web.TCPSite(server, "127.0.0.1", 0).start()
        print(f"pid {os.getpid()} serves on port {server.addresses[0][1]}")
        await worker.run(pool)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--updates", type=int, default=1000)
parser.add_argument("--peer-timeout", type=float, default=30, help="seconds after which a frozen worker is left out")
aiocoll.run(main(parser.parse_args()))
