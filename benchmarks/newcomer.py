"""Times how long a job is held up while a newcomer takes a large state, in the background and all at once.

    python benchmarks/newcomer.py

The pause is the longest step from the newcomer's start until after it has stepped, less the median step before. With
--before, a copy of another version's package, built, is measured too. The programs are written for any version.
"""

import argparse
import asyncio
import itertools
import json
import os
import statistics
import sys
import time

import numpy as np

WARM_UP, BEFORE, AFTER = 3, 6, 4  # steps: untimed, before the newcomer starts, and after it has come
TARGET = 0.25


async def train_with_adam(args: argparse.Namespace):
    """All of the state changes in every step. A third of it is the model, and the rest Adam's moments."""
    import torch

    import aiocoll.torch

    layers = max(1, round(args.mib / 3 / 16))
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(layers)))
    optimizer, batch = torch.optim.AdamW(model.parameters(), 1e-5, fused=True), torch.randn(args.batch, 2048)
    for _ in range(WARM_UP):  # a process's first passes are slow, however it gets the state
        model(batch).sum().backward()
        optimizer.zero_grad()
    await args.until_told()
    state = {"model": model, "optimizer": optimizer}
    async with aiocoll.elastic(state) as job, aiocoll.torch.average_gradients(job, model) as gradients:
        async for step in job.steps():
            async with step as group:
                model(batch).square().mean().backward()
                await gradients.wait()
            if step.committed:
                optimizer.step()
                optimizer.zero_grad()
                yield group.size


async def train_with_numpy(args: argparse.Namespace):
    """No optimizer's step can be repeated here, so what has changed is sent on admission."""
    import aiocoll

    table = np.full((args.mib, 1 << 18), os.getpid(), np.float32)
    changing = table[: args.mib // 16] if args.program == "rows" else table
    await args.until_told()
    async with aiocoll.elastic({"table": table}) as job:
        async for step in job.steps():
            async with step as group:
                await asyncio.sleep(0.2)
                total = await group.all_reduce(1.0)
            if step.committed:
                changing += total
                yield group.size


async def be_a_rank(args: argparse.Namespace) -> None:
    if args.way == "before":
        sys.meta_path[:] = [each for each in sys.meta_path if "editable" not in type(each).__module__]
        sys.path.insert(0, args.before)
    elif args.way == "at once":
        import aiocoll._elastic.tutor

        aiocoll._elastic.tutor.LEAST_BYTES = sys.maxsize

    async def until_told() -> None:
        print(flush=True)
        sys.stdin.readline()

    args.until_told = until_told
    async for size in (train_with_adam if args.program == "adam" else train_with_numpy)(args):
        print(json.dumps([time.monotonic(), size]), flush=True)


async def measure(program: str, way: str, args: argparse.Namespace) -> tuple[float, float, float]:
    """The usual step, the pause, and the time until the newcomer has stepped."""
    import aiocoll

    async with aiocoll.serve_store("127.0.0.1", 0) as store:
        env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "OMP_NUM_THREADS": "1"}
        # Or each step's gradients would be new pages, whose cost varies more than what is measured.
        env |= {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}
        command = sys.executable, __file__, *sys.argv[1:], "--rank-of", program, way
        places = [{"RANK": str(rank), "WORLD_SIZE": str(args.ranks)} for rank in range(args.ranks)]
        pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
        ranks = [await asyncio.create_subprocess_exec(*command, env=env | each, **pipes) for each in [*places, {}]]
        try:
            for rank in ranks:  # so that starting Python and building the model do not take the job's cores
                await rank.stdout.readline()
            for rank in ranks[:-1]:
                rank.stdin.write(b"\n")
            commits = []
            while [size for _, size in commits].count(args.ranks + 1) < AFTER:
                commits.append(json.loads(await asyncio.wait_for(ranks[0].stdout.readline(), 120)))
                if len(commits) == WARM_UP + BEFORE + 1:
                    ranks[-1].stdin.write(b"\n")
        finally:
            for rank in ranks:
                rank.kill()
            for rank in ranks:
                await rank.wait()
    steps = [after - before for (before, _), (after, _) in itertools.pairwise(commits[WARM_UP:])]
    if args.verbose:
        print(program, way, *(f"{each:.2f}" for each in steps))
    usual = statistics.median(steps[:BEFORE])
    return usual, max(steps[BEFORE:]) - usual, commits[-AFTER][0] - commits[WARM_UP + BEFORE][0]


async def compare(args: argparse.Namespace) -> None:
    ways, missed = ["background", "at once", *["before"] * bool(args.before)], False
    for program in args.programs or ["adam", "rows", "all"]:
        found = {way: [] for way in ways}
        for _, way in itertools.product(range(args.rounds), ways):
            found[way].append(await measure(program, way, args))
        medians = {way: list(map(statistics.median, zip(*rows, strict=True))) for way, rows in found.items()}
        for way, (usual, pause, until) in medians.items():
            print(f"{program:5}{way:11} a step {usual:5.2f} s, the pause {pause:5.2f} s", end=" ")
            print(f"({pause / medians[ways[-1]][1]:4.2f} times), the newcomer steps after {until:5.1f} s", flush=True)
        missed |= program == "adam" and medians["background"][1] > TARGET * medians[ways[-1]][1]
    if args.check and missed:
        raise SystemExit("aiocoll misses its target")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-n", dest="ranks", type=int, default=1, help="before the newcomer. Each should have a core")
    parser.add_argument("--mib", type=int, default=1024, help="in the state")
    parser.add_argument("--batch", type=int, default=32)
    programs = "torch with Adam; a NumPy table of which a sixteenth of the rows change, or all"
    parser.add_argument("--program", dest="programs", choices=["adam", "rows", "all"], action="append", help=programs)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--before", metavar="FOLDER", help="that holds another version's package")
    parser.add_argument("--verbose", action="store_true", help="print every step's time")
    parser.add_argument("--check", action="store_true", help="fail if Adam's pause is above a quarter of --before's")
    parser.add_argument("--rank-of", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.check and not arguments.before:
        parser.error("--check needs --before")
    if arguments.rank_of:
        arguments.program, arguments.way = arguments.rank_of
    asyncio.run((be_a_rank if arguments.rank_of else compare)(arguments))
