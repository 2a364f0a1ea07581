"""The examples for training frameworks, each beside Gloo, on two ranks of `aiocoll run`."""

import gc
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState
from checks import run_checks
from torch.nn.parallel import DistributedDataParallel

import aiocoll.torch

ROOT = Path(__file__).parents[3]
os.chdir(sys.argv[1])


def destroy_after_the_model(destroy=dist.destroy_process_group):
    """A DDP model that is the last to hold a Gloo group joins Gloo's threads while they need its GIL."""
    assert not any(type(each) is DistributedDataParallel for each in gc.get_objects())
    destroy()


def compare_recipe_with_gloo(package):
    recipe = (ROOT / f"examples/train_{package}.py").read_text()
    weights = []
    for backend in "aiocoll", "gloo":
        torch.manual_seed(0)
        exec(recipe.replace('"aiocoll"', f'"{backend}"').replace("dist.destroy_process_group()", ""), names := {})
        assert dist.get_backend() == backend and (backend == "gloo" or aiocoll.torch.stats()["calls_completed"] >= 8)
        weights.append(list(names["model"].parameters()))
        names.clear()
        gc.collect()
        destroy_after_the_model()
        AcceleratorState._reset_state(reset_partial_state=True)
    torch.testing.assert_close(*weights)


def check_accelerate():
    compare_recipe_with_gloo("accelerate")


def check_a_compiled_trainer():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=384, n_embd=32, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tiny := f"tiny{os.environ['RANK']}")
    transformers.ByT5Tokenizer().save_pretrained(tiny)
    example = runpy.run_path(ROOT / "examples/finetune.py")
    Path(text := f"{tiny}.txt").write_text(" ".join(f"{number} squared is {number**2}." for number in range(800)))
    options = [text, "--model", tiny, "--rate", "0.01", "--compiler", "aot_eager"]
    both = (example["parser"].parse_args([*options, "--backend", name]) for name in ("aiocoll", "gloo"))
    with mock.patch.object(dist, "destroy_process_group", destroy_after_the_model):
        ours, theirs = map(example["finetune"], both)
    torch.testing.assert_close(ours, theirs)
    assert len(ours) == 6 and ours[-1] < ours[0] and torch._dynamo.utils.counters["stats"]["unique_graphs"]


def check_lightning():  # last, since it removes WORLD_SIZE
    compare_recipe_with_gloo("lightning")


run_checks(globals())
