"""Whatever reads the table of collectives agrees with it, and refuses a collective that it does not know."""

import inspect

import numpy as np
import pytest
from example_backend import StoreBackend

from aiocoll import Group
from aiocoll._model import collectives
from aiocoll._model.arrays import as_array, form_of
from aiocoll._model.collectives import COLLECTIVES, Collective
from aiocoll._model.spec import Spec
from aiocoll._plans.program import Compiler, Program
from aiocoll.testing import ranks


@pytest.fixture
def unknown(monkeypatch):
    monkeypatch.setattr(collectives, "COLLECTIVES", {})
    return Collective("nonesuch", reduces=True)


@pytest.mark.parametrize("name", [name for name in COLLECTIVES if name != "graph_replay"])
def test_each_row_describes_the_method_of_its_name(name):
    row, parameters = COLLECTIVES[name], inspect.signature(getattr(Group, name)).parameters
    assert (row.rooted, row.reduces) == ("root" in parameters, "op" in parameters)


def test_a_collective_with_no_algorithm_is_an_error_and_no_barrier(unknown):
    with pytest.raises(NotImplementedError, match="nonesuch has no algorithm"):
        Compiler(0, (0, 0)).compile(Spec(unknown))


async def test_a_backend_refuses_a_collective_that_it_has_never_heard_of(unknown):
    array = as_array(np.ones(2), "x")
    program = Program(None, Spec(unknown, (form_of(array),)))
    async with ranks(1, backend=StoreBackend) as (group,):
        with pytest.raises(NotImplementedError, match="nonesuch is unsupported"):
            group._dispatcher.executor().prepare(program, [], [array], False, False)
