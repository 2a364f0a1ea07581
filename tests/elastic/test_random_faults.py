"""A quick share of what tests/training_chaos.py and tests/checkpoint_chaos.py run at length."""

import importlib.util

import pytest

pytest.importorskip("torch")
import checkpoint_chaos
import training_chaos


async def test_seeded_training_programs_end_with_one_processs_result():
    seen = await training_chaos.explore("async", range(12))
    assert (
        seen["compared with one process"] >= 4 and seen["kills"] and seen["leaves"] and seen["newcomers that stepped"]
    )


@pytest.mark.parametrize(("form", "runs"), [("ddp", 10), ("hsdp", 5), ("tensor parallel", 2), ("optax", 1)])
async def test_so_do_programs_without_async(form, runs):
    if form == "optax" and not importlib.util.find_spec("optax"):
        pytest.skip("optax is not installed")
    seen = await training_chaos.explore(form, range(runs))
    assert seen["compared with one process"] == runs and seen["kills"] + seen["leaves"]


async def test_kills_while_saving_and_resuming_lose_no_checkpoint():
    trial = await checkpoint_chaos.explore(kills=20, seed=0)
    assert trial.seen.total() == 20 and trial.saved
