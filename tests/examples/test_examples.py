"""The examples, and every block of the docs that is fenced as python, run as a user would run them."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
BLOCKS = {
    f"{page.relative_to(ROOT)}-{number}": block
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    for number, block in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE), 1)
}


def run(*arguments, cwd=ROOT):
    done = subprocess.run([sys.executable, "-m", *map(str, arguments)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_the_smallest_example():
    assert run("aiocoll", "run", "-n", 2, "examples/all_reduce.py").count("[1. 3. 5. 7.]") == 2


def test_four_ranks_learn_the_digits_as_one_process_does(tmp_path):
    output = run("aiocoll", "run", "-n", 4, "examples/train_digits.py", "--save", tmp_path / "four.npy")
    assert float(re.search(r"accuracy: ([\d.]+)%", output)[1]) >= 95
    assert "bit-identical on all 4 ranks: True" in output
    run("aiocoll", "run", "-n", 1, "examples/train_digits.py", "--save", tmp_path / "one.npy")
    np.testing.assert_allclose(np.load(tmp_path / "four.npy"), np.load(tmp_path / "one.npy"), rtol=0, atol=1e-9)


def test_elastic_training_replaces_a_rank():
    output = run("aiocoll", "run", "-n", 4, "--max-restarts", 1, "examples/elastic_training.py", "--min-size", 4)
    assert re.search(r"step 200: member 1 .* left and member 4 .* came", output)
    ends = re.findall(r"step 1000: test accuracy ([\d.]+)%, checksum (.*)", output)
    assert ends == ends[:1] * 4 and float(ends[0][0]) >= 95


def test_diloco_tunes_a_tiny_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=384, n_embd=32, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "tiny")
    options = "--model", tmp_path / "tiny", "--rate", 3e-3, "--batch", 4, "--save", tmp_path / "tuned"
    (text := tmp_path / "text.txt").write_text(" ".join(f"{number} squared is {number**2}." for number in range(800)))
    output = run("aiocoll", "run", "-n", 2, "examples/diloco.py", text, *options)
    first, last = map(float, re.findall(r"held-out loss.*: (\S+)", output))
    assert last < 0.7 * first and transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")


@pytest.mark.parametrize("size", [2, 3])
def test_a_tiny_model_split_over_ranks_generates_what_it_does_whole(size, tmp_path):
    transformers = pytest.importorskip("transformers")
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=384, n_embd=32, n_layer=2, n_head=4, initializer_range=0.5, bos_token_id=1, eos_token_id=1
    )
    model = transformers.GPT2LMHeadModel(config)
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            bias.data.normal_()  # they start as zeros, which would hide one that is added twice
    model.save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    output = run("aiocoll", "run", "-n", size, "examples/tensor_parallel.py", "--model", tmp_path, "--check")
    assert "one process gives the same tokens" in output


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_of_the_docs_runs(name, tmp_path):
    block, script = BLOCKS[name], tmp_path / "test_block.py"
    if re.search(r"^import .*\btorch\b", block, re.MULTILINE):
        pytest.importorskip("torch")
    script.write_text(block)
    if "def test_" in block:
        run("pytest", "-o", "asyncio_mode=auto", script, cwd=tmp_path)
    else:
        run("aiocoll", "run", "-n", 2, script, cwd=tmp_path)
