"""examples/live_weights.py, whose answers are held against a second run of its training."""

import asyncio
import contextlib
import copy
import functools
import importlib
import os
import re
import signal
import sys
from pathlib import Path

import aiohttp
import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

EXAMPLES, PROMPT = Path(__file__).parents[2] / "examples", "7 squared is"


async def ask_until(url, is_enough):
    answers = []
    async with aiohttp.ClientSession() as session:
        while not is_enough({answer["version"] for answer in answers}):
            async with session.get(url, params={"prompt": PROMPT}) as response:
                answers += [await response.json()] * (response.status == 200)
    return answers


async def answers_of(arguments, versions):
    """Ask two servers until each has answered from so many versions, kill one, and ask the other and a new one."""

    async def next_server():
        while not (found := re.search(rb"pid (\d+) serves on port (\d+)", line := await process.stdout.readline())):
            assert line, "it has ended"
        return int(found[1]), f"http://127.0.0.1:{int(found[2])}/generate"

    async def ask(*urls):
        asked = await asyncio.gather(*(ask_until(url, lambda seen: len(seen) >= versions) for url in urls))
        return [answer for answers in asked for answer in answers]

    command = "-m", "aiocoll", "run", "-n", "3", "--max-restarts", "1", EXAMPLES / "live_weights.py", *arguments
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    process = await asyncio.create_subprocess_exec(sys.executable, *command, env=env, stdout=asyncio.subprocess.PIPE)
    try:
        (victim, first), (_, second) = await next_server(), await next_server()
        answers = await ask(first, second)
        os.kill(victim, signal.SIGKILL)
        answers += await ask(second)
        return answers + await ask((await next_server())[1])
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.communicate()


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=[pytest.mark.slow, pytest.mark.timeout(1200)])])
async def test_each_answer_comes_from_exactly_one_version(tiny_model, tmp_path, monkeypatch, request, real):
    (text := tmp_path / "text.txt").write_text(" ".join(f"{number} squared is {number**2}." for number in range(800)))
    arguments = [str(text), "--steps", "1000000", *([] if real else ["--model", tiny_model, "--rate", "1e-3"])]
    answers = await answers_of(arguments, 3 if real else 6)

    monkeypatch.syspath_prepend(EXAMPLES)
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # as in the example's ranks, so that sums round alike
    example, wanted = importlib.import_module("live_weights"), {answer["version"] for answer in answers}
    args = example.parser.parse_args(arguments)
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(args.model), {}
    for version, model in zip(range(1, max(wanted) + 1), example.training(args), strict=False):
        if version in wanted:
            prompt = tokenizer(PROMPT, add_special_tokens=False).input_ids
            tokens, logprob = example.generate(copy.deepcopy(model).bfloat16(), prompt)
            expected[version] = {"text": tokenizer.decode(tokens), "logprob": logprob, "version": version}
    assert answers == [expected[answer["version"]] for answer in answers]
    assert len({each["logprob"] for each in expected.values()}) > len(expected) / 2  # or a mixture would not show
