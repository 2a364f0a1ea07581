import asyncio
import itertools
import json
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from processes import finish, scripts

import aiocoll
from aiocoll._cli import main
from aiocoll._diagnostics.trace_file import CALLS_KEPT
from aiocoll.testing import ranks, run_in_loop

# Stands for traces that users have kept, so it never changes. Its hosts' wall clocks are a minute apart.
VERSION_1 = Path(__file__).with_name("traces_v1")


@pytest.fixture
def traces(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOCOLL_TRACE", str(tmp_path / "traces"))
    return tmp_path / "traces"


@pytest.fixture
def merge(traces, capsys):
    def merge(*options, code=0):
        assert main(["trace", str(traces), *map(str, options)]) == code
        return "".join(capsys.readouterr())

    return merge


def slices(traces):
    return [event for event in json.loads((traces / "timeline.json").read_text())["traceEvents"] if event["ph"] == "X"]


def test_version_1_opens_and_its_clocks_are_aligned(traces, merge):
    shutil.copytree(VERSION_1, traces)
    merge("-o", traces / "earlier.json")
    assert "Straggler: rank 1 (host b, pid 811) kept others waiting for 500 ms" in merge()
    assert [round(event["ts"] / 1e3) for event in slices(traces)] == [1000, 2000, 3000, 1250, 2250, 3000]
    assert json.loads((traces / "timeline.json").read_text())["otherData"]["version"] == 1


async def test_the_rank_that_comes_last_is_named_and_slices_never_overlap(traces, merge):
    async with ranks(3) as groups:
        works = [group.all_reduce(np.ones(4)) for group in groups[::2] for _ in range(3)]
        await asyncio.sleep(0.3)  # the lateness under test
        await asyncio.gather(*works, *(groups[1].all_reduce(np.ones(4)) for _ in range(3)))
    assert "Straggler: rank 1 " in merge()
    events = slices(traces)
    assert len(events) == 9
    for one, other in itertools.pairwise(events):
        assert one["tid"] != other["tid"] or one["ts"] + one["dur"] <= other["ts"]


async def test_the_rank_that_is_late_for_a_key_is_named_with_it(traces, merge):
    async with ranks(3) as groups:
        works = [group.barrier(key="slow") for group in groups[::2]]
        await asyncio.sleep(0.3)  # the lateness under test
        await asyncio.gather(*works, groups[1].barrier(key="slow"))
    assert re.search(r"Straggler: rank 1 .* in barrier key='slow' at test_trace", merge())
    assert {"key": "'slow'", "late": [1]}.items() <= slices(traces)[0]["args"].items()
    async with ranks(2) as groups:
        with pytest.raises(TimeoutError):
            await groups[1].barrier(key=7, timeout=0)
    assert re.search(r"Straggler: rank 0 .* had not called barrier key=7", merge())


async def test_a_break_writes_the_trace_and_a_rank_that_never_called_is_named(traces, merge):
    verdict = "had not called barrier seq=1: it had made no call"
    async with ranks(3) as groups:
        await asyncio.gather(groups[0].barrier(timeout=0.05), groups[1].barrier(), return_exceptions=True)
        await asyncio.gather(*(group._internal.on_control_loop(group._local.control.wait_broken()) for group in groups))
        assert verdict in merge()
        with pytest.raises(aiocoll.GroupError):
            await groups[2].barrier()  # too late to count
    (line,) = (line for line in merge().splitlines() if "Straggler" in line)
    assert "rank 2 " in line and verdict in line


async def test_exit_writes_the_trace_and_a_killed_rank_is_named(traces, merge, port, monkeypatch):
    monkeypatch.setattr("aiocoll._diagnostics.stragglers._NOTICEABLE", 600)  # or a busy machine would make a slow rank
    source = """
    async def main():
        global group
        group = await aiocoll.init()
        await group.barrier()
        await group.store.barrier("finished", RANK, 3)  # or the death could fail that call on a slower rank
        if RANK == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        await group.wait_broken()
        group = await group.recover()
        await group.barrier()
    asyncio.run(main())
    """
    async with scripts(source, 3, port) as processes:
        for process, status in zip(processes, [0, 0, -signal.SIGKILL], strict=True):
            await finish(process, status)
    output = merge()
    for part in "job 1 of 1", "No trace from rank 2", "Straggler: rank 2 ", '"world": 2 ranks, 1 collectives':
        assert part in output


def straggler(output):
    (line,) = (line for line in output.splitlines() if "traggler" in line)
    return line


@pytest.mark.parametrize("link", ["collective", "key", "message"])
async def test_a_rank_that_is_late_because_it_waited_elsewhere_is_not_named(traces, merge, link):
    """Rank 2 is slow and keeps rank 1, which is then later still for the others."""

    async def work(group):
        inner, outer = await group.split(group.rank in (1, 2)), await group.split(group.rank != 2)
        for turn in range(2):
            await asyncio.sleep(0.3 * (group.rank == 2))  # the lateness under test
            if link == "message" and group.rank in (1, 2):
                await (inner.send_object(None, 0) if group.rank == 2 else inner.recv_object(1))
            elif group.rank in (1, 2):
                await inner.barrier(key=turn if link == "key" else None)
            await asyncio.sleep(0.02 * (group.rank == 1))
            await outer.barrier()
            await group.barrier()

    await run_in_loop(work, 4)
    assert straggler(merge()).startswith("Straggler: rank 2 ")


@pytest.mark.parametrize("link", ["collective", "message"])
async def test_a_hang_is_followed_through_other_groups_to_its_cause(traces, merge, link):
    async with ranks(3) as groups:
        first = await asyncio.gather(*(group.new_group([1, 0]) for group in groups[:2]))
        second = await asyncio.gather(*(group.new_group([2, 1]) for group in groups[1:]))
        cause = second[0].barrier() if link == "collective" else second[0].recv_object(0)
        with pytest.raises(TimeoutError):
            await first[0].barrier(timeout=0.05)
        second[0].abort()
        await asyncio.gather(cause, return_exceptions=True)
    assert re.match(r'Straggler: rank 2 .* in group "ranks 1, 2"', straggler(merge()))


async def test_ranks_that_wait_for_each_other_in_two_groups_are_a_deadlock(traces, merge):
    async with ranks(2) as groups:
        copies = await asyncio.gather(*(group.dup() for group in groups))
        await asyncio.gather(groups[0].barrier(timeout=0.05), copies[1].barrier(timeout=0.05), return_exceptions=True)
    assert "may be a deadlock" in straggler(merge())


async def test_a_slow_rank_matters_more_than_a_loss_that_the_job_survived(traces, merge):
    async def work(group):
        await group.barrier()
        if group.rank == 0:
            return
        with pytest.raises(aiocoll.GroupError):
            await group.barrier()
        group = await group.recover()
        await asyncio.sleep(0.3 * (group.rank == 1))  # the lateness under test
        await group.barrier()

    await run_in_loop(work, 4)
    assert re.match(r"Straggler: rank 2 .* kept others waiting", straggler(merge()))


async def test_jobs_are_kept_apart_and_records_are_bounded(traces, merge):
    async def work(group, count):
        await group.dup()
        for _ in range(count):
            await group.barrier()

    await run_in_loop(work, 2, 1)
    await run_in_loop(work, 1, 1500)
    assert merge().count("job ") == 2
    assert "job 1 " not in merge("--job", 2)
    assert len(slices(traces)) == CALLS_KEPT
    assert "no job 3" in merge("--job", 3, code=1)


async def test_a_failure_to_write_is_only_logged(traces, caplog):
    traces.write_text("in the way")
    await run_in_loop(lambda group: group.barrier(), 2)
    assert "could not write its trace" in caplog.text


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda text: text[:99], "is damaged"),
        (lambda text: "[" * 100_000, "is damaged"),
        (lambda text: text.replace('"rank": 1', '"rank": 2'), "out of range"),
        (lambda text: text.replace('"started": 9001.25', '"started": NaN'), "started is missing or malformed"),
        (lambda text: text.replace('"calls"', '"cells"'), "calls is missing"),
        (lambda text: '{"lr": 0.1}', "is not an aiocoll trace"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "Upgrade aiocoll"),
    ],
)
def test_a_bad_file_is_named(traces, merge, spoil, complaint):
    path = shutil.copytree(VERSION_1, traces) / "5f0c-rank1.json"
    path.write_text(spoil(path.read_text()))
    output = merge(code=1)
    assert path.name in output and complaint in output


def test_bad_paths_are_refused(traces, merge):
    assert "not a directory" in merge(code=1)
    traces.mkdir()
    assert "holds no traces" in merge(code=1)
    shutil.copytree(VERSION_1, traces, dirs_exist_ok=True)
    assert "is a rank's trace" in merge("-o", traces / "5f0c-rank0.json", code=1)
    assert "not a regular file" in merge("-o", traces, code=1)
    assert "cannot write" in merge("-o", traces / "no" / "such.json", code=1)
