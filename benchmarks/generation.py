"""Tokens a second of examples/tensor_parallel.py, with its all-reduce from each library. Prints a Markdown table."""

import argparse
import contextlib
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from contenders import enter
from turns import job, requests

sys.path.append(str(Path(__file__).parents[1] / "examples"))

CONTENDERS = "aiocoll", "mpi", "gloo"
PROMPT = "The ship came in at"


async def take_turns(name: str, path: str) -> None:
    """Each request names a model and a number of tokens. The answer is those tokens, and the seconds they took."""
    from tensor_parallel import AutoTokenizer, GPT2LMHeadModel, Shard

    async with enter(name) as we:
        shard = None
        for (model, count), answer in requests(path):
            if shard is None:
                prompt = AutoTokenizer.from_pretrained(model)(PROMPT, add_special_tokens=False).input_ids
                shard = Shard(GPT2LMHeadModel.from_pretrained(model), we.rank, we.size)
                all_reduce = _all_reduce_of(name, we.group)
            await we.mean()
            started = time.perf_counter()
            tokens = await shard.generate(prompt, count, all_reduce)
            answer([tokens, time.perf_counter() - started])


def _all_reduce_of(name: str, group: Any) -> Any:
    """Each as its own users would write it."""
    if name == "aiocoll":
        return group.all_reduce
    if name == "mpi":
        from mpi4py.MPI import IN_PLACE

    async def blocking(x: Any) -> None:
        group.Allreduce(IN_PLACE, x.numpy()) if name == "mpi" else group.all_reduce(x)

    return blocking


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", type=int, default=2, help="ranks")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tokens", type=int, default=16, help="in each turn")
    parser.add_argument("--turns", type=int, default=60)
    args = parser.parse_args()
    rates: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    with contextlib.ExitStack() as stack:
        jobs = {name: stack.enter_context(job(take_turns, name, args.n)) for name in CONTENDERS}
        if len({str(tokens) for each in jobs.values() for tokens, _ in each.ask(args.model, args.tokens)}) > 1:
            sys.exit("the contenders generate different tokens")
        for turn in range(args.turns):
            for name in CONTENDERS[turn % 3 :] + CONTENDERS[: turn % 3]:
                rates[name].append(args.tokens / max(seconds for _, seconds in jobs[name].ask(args.model, args.tokens)))
    print("| | Tokens a second | Ours over that (quartiles) |\n|---|--:|--:|")
    for name, theirs in rates.items():
        low, middle, high = statistics.quantiles(a / b for a, b in zip(rates["aiocoll"], theirs, strict=True))
        print(f"| {name} | {statistics.median(theirs):.1f} | {middle:.3f} ({low:.2f}-{high:.2f}) |")


if __name__ == "__main__":
    main()
