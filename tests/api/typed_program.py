"""Never run: mypy and pyright read it. A line that ends in an ignore must be an error, or they complain of that."""

# pyright: reportUnnecessaryTypeIgnoreComment=error
import asyncio
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Parameter

import aiocoll
from aiocoll import Work

Floats = NDArray[np.float32]
Row = np.ndarray[tuple[int], np.dtype[np.float32]]


async def futures(x: Floats, row: Row, tensor: Tensor, weight: Parameter, state: dict[str, Tensor], op: str) -> None:
    async with aiocoll.init(transport="tcp") as group:
        assert_type(group.empty((2, 3), np.float32), Floats)
        assert_type(group.empty(tensor.shape, tensor.dtype), Any)
        assert_type(group.all_reduce(x), Work[Floats])
        assert_type(await group.all_reduce(x, "avg", timeout=None), Floats)
        assert_type(await asyncio.wait_for(group.all_reduce(tensor, op), 1), Tensor)
        assert_type(await group.all_reduce(state), dict[str, Tensor])
        assert_type(await group.all_reduce(x, out=tensor), Tensor)
        assert_type(await group.broadcast(weight, 1), Parameter)
        assert_type(await group.reduce(row, 0, "max"), Row)
        assert_type(await group.all_gather(row), Floats)  # of another shape
        assert_type(await group.all_gather(weight, counts=[1, 2]), Tensor)
        assert_type(await group.all_gather(b"bytes"), Any)
        assert_type(await group.all_gather(np.float32(1)), Any)
        assert_type(await group.all_gather(b"bytes", out=x), Floats)
        assert_type(await group.gather(x), Floats | Any)
        assert_type(await group.gather(x, 1, out=tensor), Tensor | Any)
        assert_type(await group.scatter(None, out=x), Floats)
        assert_type(await group.reduce_scatter(tensor, "min"), Tensor)
        assert_type(await group.all_to_all(x, send_counts=[1], recv_counts=[1], timeout=1), Floats)
        assert_type(await group.recv([x], 0), list[Floats])
        assert_type(group.send(x, 1), Work[Any | None])
        assert_type(group.barrier(), Work[Any | None])
        assert_type(await group.broadcast_object((1, 2)), Any)
        assert_type(await group.all_gather_object(1), list[Any])
        assert_type(await group.gather_object(1), list[Any] | Any)
        assert_type(await group.recv_object(0), Any)
        group.all_gather(x, count=[1])  # type: ignore[call-overload]
        group.scatter(x)  # type: ignore[call-arg]


def blocking(group: aiocoll.Group, x: Floats, tensor: Tensor, maybe: Floats | None) -> None:
    assert_type(group.blocking.all_reduce(x), Floats)
    assert_type(group.blocking.all_reduce(x, out=tensor), Tensor)
    assert_type(group.blocking.all_gather(tensor), Tensor)
    assert_type(group.blocking.gather(x), Floats | Any)
    assert_type(group.blocking.gather(x, out=maybe), Floats | Any)
    assert_type(group.blocking.recv(x, 0), Floats)
    assert_type(group.blocking.all_gather_object(1), list[Any])


async def everyday(group: aiocoll.Group, x: Floats, tensor: Tensor, maybe: Floats | None) -> None:
    await asyncio.wait([group.send(x, 1), group.recv(x, 1), group.all_reduce(tensor)])
    works = [group.send(x, 1)]
    works.append(group.recv(x, 1))
    whole, objects = await group.gather(x), await group.gather_object(1)
    if group.rank == 0:
        print(whole.sum(), sum(objects))
    print((await group.all_reduce(x, out=maybe)).sum(), (await group.all_gather(x, out=maybe)).sum())
    assert group.blocking.barrier() is None
