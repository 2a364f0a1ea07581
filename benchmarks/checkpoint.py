"""Times `job.save()` of 1 GiB beside a plain write and sync of the same bytes, and sees whether the loop stays free."""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from launching import launch

TIME_TARGET, LATENESS_TARGET = 1.3, 0.02
ARRAYS = 256


async def save(_: str, folder: str, mebibytes: int, rounds: int) -> list[list[float]]:
    """For each round: the plain write's time, the save's, and the most that a 1 ms ticker was late during that."""
    import aiocoll

    random = np.random.default_rng(0)
    arrays, found = [random.random((mebibytes << 17) // ARRAYS) for _ in range(ARRAYS)], []
    async with aiocoll.elastic({"arrays": arrays}, checkpoint=folder) as job:
        async for step in job.steps(rounds):
            async with step as group:
                plain = write_plainly(Path(folder), step.number, arrays) if group.rank == 0 else 0.0
            ticker, started = asyncio.create_task(tick(lateness := [0.0])), time.perf_counter()
            await job.save()
            found.append([plain, time.perf_counter() - started, max(lateness)])
            ticker.cancel()
    return found


def write_plainly(folder: Path, number: int, arrays: list[np.ndarray]) -> float:
    (folder / f"plain{number - 1}").unlink(missing_ok=True)
    os.sync()
    started = time.perf_counter()
    with open(folder / f"plain{number}", "wb", buffering=0) as file:
        for array in arrays:
            file.write(array)
        os.fsync(file.fileno())
    return time.perf_counter() - started


async def tick(lateness: list[float]) -> None:
    while True:
        due = time.perf_counter() + 0.001
        await asyncio.sleep(0.001)
        lateness.append(time.perf_counter() - due)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", dest="ranks", type=int, default=2)
    parser.add_argument("--mebibytes", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--check", action="store_true", help="fail if the save misses a target")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        ranks = launch(save, "aiocoll", args.ranks, folder, args.mebibytes, args.rounds)
    plain, saved, _ = (statistics.median(column) for column in zip(*ranks[0], strict=True))
    late = max(statistics.median(row[2] for row in rows) for rows in ranks)
    print(
        f"A plain write and sync takes {plain:.2f} s, and job.save() {saved:.2f} s: {saved / plain:.2f} times as long."
    )
    print(f"In the median round, a 1 ms ticker is at most {late * 1e3:.1f} ms late.")
    if args.check and (saved > TIME_TARGET * plain or late > LATENESS_TARGET):
        raise SystemExit("the save misses a target")


if __name__ == "__main__":
    main()
