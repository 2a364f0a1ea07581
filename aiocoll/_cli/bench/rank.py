"""What each rank of `aiocoll bench` does: checks, times, and on rank 0 prints."""

import asyncio
import json
import statistics
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..._api.group import Group
from ..._api.init import run
from .cases import Case, find_dtype, make_case

_BATCHES = 5
_ROW = "{:<15}{:>12}{:>13}{:>12}{:>12}  {}"


class Settings(NamedTuple):
    collectives: Sequence[str]
    sizes: Sequence[int]
    dtype: str
    op: str
    seconds: float  # for each row
    json: str | None  # a file, or "-" for standard output


async def report(group: Group, settings: Settings) -> int:
    """Measure every row, and return the exit status: 1 if any result was wrong."""

    def say(line: str) -> None:
        if group.rank == 0 and settings.json != "-":
            print(line, flush=True)

    dtype, hosts = find_dtype(settings.dtype), len({member.host for member in group.members})
    say(f"ranks: {group.size}, hosts: {hosts}, dtype: {dtype}, op: {settings.op}")
    say(_ROW.format("collective", "bytes", "time (us)", "alg (GB/s)", "bus (GB/s)", "check"))
    rows = []
    for name in settings.collectives:
        done = set()
        for nbytes in settings.sizes:
            case = make_case(group, name, nbytes, dtype, settings.op)
            if case.nbytes not in done:  # small sizes may round to the same
                done.add(case.nbytes)
                rows.append(row := {"collective": name, **await _measure(group, case, settings.seconds)})
                figures = f"{row['time_us']:.1f}", f"{row['algbw_gb_s']:.3f}", f"{row['busbw_gb_s']:.3f}"
                say(_ROW.format(name, case.nbytes, *figures, "ok" if row["correct"] else "WRONG"))
    right = all(row["correct"] for row in rows)
    if group.rank == 0:
        about = {"version": 1, "ranks": group.size, "hosts": hosts, "dtype": str(dtype), "op": settings.op}
        text = json.dumps({**about, "results": rows})
        if settings.json == "-":
            print(text, flush=True)
        elif settings.json:
            Path(settings.json).write_text(text + "\n")
        if not right:
            print("aiocoll bench: some results were wrong", file=sys.stderr, flush=True)
    await group.barrier()  # a launcher may end rank 0 as soon as another rank fails
    return int(not right)


async def report_on_uvloop(group: Group, settings: Settings) -> int:
    """Run `report` on uvloop, for the ranks of `-n`: figures must not depend on who started the ranks."""
    return await asyncio.to_thread(run, report(group, settings))


async def _measure(group: Group, case: Case, seconds: float) -> dict[str, Any]:
    await case.call()
    wrong = await _worst(group, not case.is_right())
    case.source.fill(0)  # reducing in place again and again would overflow
    calls = 1
    while (guess := await _batch(group, case.call, calls)) * calls < seconds / _BATCHES / 8:
        calls *= 4
    calls = max(1, int(seconds / _BATCHES / guess))
    each = statistics.median([await _batch(group, case.call, calls) for _ in range(_BATCHES)])
    speed = case.nbytes / each / 1e9
    return {
        "bytes": case.nbytes,
        "calls": calls * _BATCHES,
        "time_us": each * 1e6,
        "algbw_gb_s": speed,
        "busbw_gb_s": speed * case.bus_factor,
        "correct": not wrong,
    }


async def _batch(group: Group, call: Callable[[], Awaitable[Any]], calls: int) -> float:
    """Return the seconds a call on the slowest rank, since one that only sends is done before its data arrives."""
    await group.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        await call()
    return await _worst(group, (time.perf_counter() - start) / calls)


async def _worst(group: Group, value: float) -> float:
    return float((await group.all_reduce(np.array([value], np.float64), "max"))[0])
