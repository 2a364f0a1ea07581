"""What a rank raises reaches the test that started it."""

import pytest

from aiocoll.testing import run_in_loop, run_in_processes


async def ends_as(group, outcome):
    if group.rank == 1:
        getattr(pytest, outcome)("rank 1 says so")
    await group.barrier()


@pytest.mark.parametrize("run", [run_in_loop, run_in_processes])
@pytest.mark.parametrize("outcome", ["skip", "xfail", "fail"])
async def test_a_rank_can_skip_or_fail_the_test(run, outcome):
    with pytest.raises(BaseException, match="rank 1 says so") as caught:
        await run(ends_as, 2, outcome)
    assert caught.type is getattr(pytest, outcome).Exception
