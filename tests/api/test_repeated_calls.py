"""A call like an earlier one is started by the binding alone, and must do just what that one's checks would have."""

import asyncio
import contextlib
import copy
import gc
import inspect
import pickle
import pydoc
import sys
import threading
import weakref
from collections import OrderedDict
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from processes import finish, scripts

import aiocoll
from aiocoll.testing import ranks, run_in_loop

PACKAGE = str(Path(aiocoll.__file__).parent)


@pytest.fixture
async def group():
    async with ranks(1) as (group,):
        yield group


@pytest.fixture(params=["numpy", "torch"])
def make(request):
    return np.array if request.param == "numpy" else pytest.importorskip("torch").tensor


def ours_during(call, *arguments):
    """Our Python functions that it runs, and its result."""
    names = set()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            names.add(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        return names, call(*arguments)
    finally:
        sys.setprofile(None)


CALLS = {
    "all_reduce": lambda calls, x, out: calls.all_reduce(x),
    "all_reduce into": lambda calls, x, out: calls.all_reduce(x, "max", out=out, timeout=5),
    "broadcast": lambda calls, x, out: calls.broadcast(x, np.int64(0), timeout=2.5),
    "reduce": lambda calls, x, out: calls.reduce(x, root=0),
    "all_gather": lambda calls, x, out: calls.all_gather(x, counts=[2]),
    "gather": lambda calls, x, out: calls.gather(x, out=out),
    "scatter": lambda calls, x, out: calls.scatter(x, out=out, counts=(2,)),
    "reduce_scatter": lambda calls, x, out: calls.reduce_scatter(x),
    "all_to_all": lambda calls, x, out: calls.all_to_all(x=x, timeout=None, out=out),
}


@pytest.mark.parametrize("name", CALLS)
async def test_a_repeated_call_runs_no_python_of_ours(group, make, name):
    for calls in group, group.blocking:
        seen, results = [], []
        for turn in range(30):
            await asyncio.sleep(0)
            x, out = make([turn, 1.0]), make([0.0, 0.0])
            names, result = ours_during(CALLS[name], calls, x, out)
            seen.append(names)
            results.append(await result if calls is group else result)
            assert type(results[-1]) is type(x) and (calls is not group or type(result) is aiocoll.Work)
        assert [result.tolist() for result in results] == [[turn, 1] for turn in range(30)]
        assert "_submit" in seen[0] and not any("_submit" in names for names in seen[1:])
        assert set() in seen  # a future goes through Python when the loop's other tasks are due a turn


async def one_turn(group, make, turn):
    rank, other = group.rank, 1 - group.rank
    x, y, got = make([turn + rank]), make([1.0, rank]), make([0])
    named = OrderedDict(a=make([rank]), b=make([2.0]))
    pair, out = [make([rank]), y], make([[0], [0]])
    names, works = ours_during(
        lambda: [
            group.all_reduce(pair),
            group.broadcast(named, 1),
            group.gather(x, 1, out=out),
            group.send(x, other, 7),
            group.recv(got, other, tag=7),
            group.barrier(),
        ]
    )
    results = await asyncio.gather(*works)
    assert all(a is b for a, b in zip(results, [pair, named, out if rank else None, None, got, None], strict=True))
    assert [each.tolist() for each in (*pair, named["a"], got)] == [[1], [2, 1], [1], [turn + other]]
    assert out.tolist() == ([[turn], [turn + 1]] if rank else [[0], [0]])
    assert ("_submit" in names) == (turn == 0)


async def test_so_it_is_with_lists_messages_and_calls_that_must_wait(make):
    async with ranks(2) as groups:
        for turn in range(3):
            await asyncio.gather(*(one_turn(group, make, turn) for group in groups))


async def resembles(group):
    rank = group.rank
    for _ in range(2):
        assert (await group.all_reduce(np.array([2, rank]), "max")).tolist() == [2, 1]
        assert (await group.all_reduce(np.array([2, rank]), "min")).tolist() == [2, 0]
        assert (await group.all_reduce(np.array([2, rank], "i4"), "min")).tolist() == [2, 0]
        assert (await group.all_reduce(np.array([255, rank]))).tolist() == [510, 1]
        assert (await group.all_reduce(np.array([255, rank], ">i8" if rank else "<i8"))).tolist() == [510, 1]
        assert (await group.all_reduce(np.array([255, 9, rank, 9])[::2])).tolist() == [510, 1]
        for root in 0, 1:
            assert await group.broadcast(np.array(rank), root) == root
        for keys in "ab", "ba" if rank else "ab":
            summed = await group.all_reduce({key: np.array(ord(key)) for key in keys})
            assert summed == {"a": 194, "b": 196}
        tied = np.ones(2)
        for pair in [np.ones(2), np.ones(2)], [tied, tied]:
            assert (await group.all_reduce(pair))[0].tolist() == [2, 2]
        for counts in np.array([1, 2]), np.array([2, 1]):
            assert len(await group.reduce_scatter(np.ones(3), counts=counts)) == counts[rank]
        x = np.repeat([rank, rank + 2], 100_000)
        for out in np.empty_like(x), x[:]:
            assert set((await group.all_to_all(x, out=out))[100_000:]) == {1 + 2 * rank}


async def test_a_call_is_not_taken_for_one_that_resembles_it():
    await run_in_loop(resembles, 2)


async def test_a_repeated_call_refuses_what_the_first_would(group):
    x, frozen = np.ones(4), np.ones(4)
    frozen.flags.writeable = False
    for call in lambda: group.broadcast(x, 0), lambda: group.all_reduce(x), lambda: group.all_reduce([x[:2], x[2:]]):
        await call()
    for call, error, words in [
        (lambda: group.all_reduce(frozen), ValueError, "read-only"),
        (lambda: group.all_reduce([x[:2], x[1:3]]), ValueError, "overlap"),
        (lambda: group.all_reduce(np.ma.masked_array(x)), TypeError, "masked"),
        (lambda: group.all_reduce(x, timeout=-1), ValueError, "negative"),
        (lambda: group.all_reduce(x, timeout=float("nan")), ValueError, "NaN"),
        (lambda: group.all_reduce(x, timeout=True), TypeError, "seconds"),
        (lambda: group.all_reduce(x, timeuot=1), TypeError, "timeuot"),
        (lambda: group.all_reduce(x, "\ud800"), ValueError, "op"),
        (lambda: group.broadcast(x, False), TypeError, "integer"),
        (lambda: group.broadcast(x, 2**64), ValueError, "root"),
        (lambda: aiocoll.Group.barrier(), TypeError, "self"),
    ]:
        with pytest.raises(error, match=words):
            call()
    with pytest.raises(RuntimeError, match="no event loop"):
        await asyncio.to_thread(group.all_reduce, x)
    await group.close()
    with pytest.raises(RuntimeError, match="closed"):
        group.all_reduce(x)


async def test_the_same_for_tensors(group):
    torch = pytest.importorskip("torch")
    x = torch.ones(4, dtype=torch.complex64)
    await group.all_reduce(x)
    shrunk = x.clone()
    shrunk.untyped_storage().resize_(24)
    for other, words in (torch._neg_view(x), "negation"), (x.to_sparse(), "dense"), (shrunk, "freed or shrunk"):
        with pytest.raises((TypeError, ValueError), match=words):
            group.all_reduce(other)


@pytest.mark.parametrize("timeout", [0, 0.01, timedelta(milliseconds=10)])
async def test_it_has_its_own_timeout_and_its_own_line(timeout):
    async with ranks(2) as groups:
        await asyncio.gather(*(group.barrier(timeout=None) for group in groups))
        line, work = inspect.currentframe().f_lineno, groups[0].barrier(timeout=timeout)
        with pytest.raises(aiocoll.OpTimeoutError):
            await work
        assert groups[0]._core.history()[-1][3:5] == (__file__.encode(), line)


async def test_its_future_belongs_to_the_loop_that_made_the_call(group):
    async def call():
        works = [group.barrier() for _ in range(3)]
        await asyncio.gather(*works)
        return {work.get_loop() for work in works} == {asyncio.get_running_loop()}

    def two_loops():
        answers = [asyncio.run(call()), asyncio.run(call())]
        with pytest.raises(RuntimeError, match="no event loop"):
            group.barrier()
        return answers

    assert [await call(), *await asyncio.to_thread(two_loops), await call()] == [True] * 4


def test_a_loop_that_has_moved_to_another_thread_is_not_taken_for_this_ones():
    loop, stack = asyncio.new_event_loop(), contextlib.AsyncExitStack()

    async def begin():
        (group,) = await stack.enter_async_context(ranks(1))
        await asyncio.gather(group.barrier(), group.barrier())
        return group

    async def check():
        await group.all_gather_object(None)

    group, thread = loop.run_until_complete(begin()), threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        asyncio.run_coroutine_threadsafe(check(), loop).result()
        with pytest.raises(RuntimeError, match="no event loop"):
            group.barrier()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(stack.aclose())
        loop.close()


async def test_a_new_array_has_its_own_calls_dtype(group):
    for metadata in {"unit": "cm"}, {"unit": "inch"}, None:
        dtype = np.dtype("f4", metadata=metadata) if metadata else np.dtype("f4")
        assert (await group.all_gather(np.ones(2, dtype))).dtype.metadata == metadata


async def test_a_call_that_had_to_wait_lets_go_of_its_arrays(make):
    async with ranks(2) as (group, other):
        for _ in range(3):
            x, nothing = make([1.0]), make([])
            work, reference = group.all_reduce([x, nothing]), weakref.ref(x)
            if make is not np.array:
                nothing.resize_(1)  # as on a first call, which pins no empty tensor
            del x
            await other.all_reduce([make([1.0]), make([])])
            assert (await work)[0].tolist() == [2]
            del work
            await asyncio.sleep(0)
            assert reference() is None


async def test_it_keeps_nothing_alive(group, make):
    gc.disable()
    try:
        for _ in range(3):
            x = make([1.0])
            references = weakref.ref(x), weakref.ref(group.blocking.all_gather(x))
            del x
            assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


async def test_more_kinds_of_call_than_are_kept(group):
    for length in [*range(600), *range(600)]:
        assert len(group.blocking.reduce_scatter(np.ones(length))) == length


async def test_the_methods_still_describe_themselves(group):
    assert list(inspect.signature(group.reduce).parameters) == ["x", "root", "op", "key", "timeout"]
    assert (group.reduce.__name__, group.reduce.__self__) == ("reduce", group)
    text = pydoc.render_doc(aiocoll.Group, renderer=pydoc.plaintext)
    assert "root: int = 0" in text and inspect.getdoc(group.reduce).splitlines()[0] in text
    double = mock.create_autospec(aiocoll.Group, instance=True)
    double.reduce(1)
    with pytest.raises(TypeError, match="missing a required argument"):
        double.reduce()
    assert weakref.WeakMethod(group.reduce)() == group.reduce
    assert pickle.loads(pickle.dumps(aiocoll.Group.reduce)) is copy.deepcopy(aiocoll.Group.reduce)
    assert isinstance(aiocoll.Group.barrier(mock.MagicMock()), mock.MagicMock)


async def test_an_interpreter_can_exit_while_daemon_threads_repeat_calls(port):
    source = """
        import threading

        async def main():
            group, begun = await aiocoll.init(), threading.Barrier(5)

            def repeat(x):
                begun.wait()
                while True:
                    try:
                        group.blocking.all_gather(x)
                    except Exception:
                        pass

            for count in 1, 1, 1 << 20, 1 << 20:
                threading.Thread(target=repeat, args=[np.ones(count)], daemon=True).start()
            begun.wait()
            await group.barrier()

        asyncio.run(main())
    """
    async with scripts(source, 1, port) as (process,):
        await finish(process)
