import asyncio

import pytest

from aiocoll.testing import run_in_processes

torch = pytest.importorskip("torch")


async def compiled_calls(group):
    """In a process of its own, which has not imported aiocoll.torch."""
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    @torch.compile(backend=backend)
    def step(x):
        return group.all_reduce(x * 2), x + 1

    before, results = group.stats()["calls_started"], []
    for turn in range(12):
        work, _ = step(torch.arange(4.0) + 10 * group.rank + turn)
        assert isinstance(work, asyncio.Future)
        results.append((await work).tolist())
    return (
        results,
        group.stats()["calls_started"] - before,
        len(graphs),
        len(torch._dynamo.utils.counters["graph_break"]),
    )


async def test_a_call_in_a_compiled_function_runs_once_and_is_not_traced():
    expected = [(4 * (torch.arange(4.0) + turn) + 20).tolist() for turn in range(12)]
    assert await run_in_processes(compiled_calls, 2) == [(expected, 12, 2, 1)] * 2
