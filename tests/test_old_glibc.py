"""conda-forge's Python, like others that run on any Linux, lacks the newer system calls and their constants."""

import ast
import fnmatch
import os
import re
import subprocess
import sys
from pathlib import Path

from old_glibc.sitecustomize import MISSING

ROOT = Path(__file__).parent.parent

TRAINING = """
import os, runpy, sys, aiocoll

assert not hasattr(os, "memfd_create")
close = aiocoll.Group.close

def report_and_close(group):
    print("bytes by shm and tcp:", group.stats()["bytes_sent_shm"], group.stats()["bytes_sent_tcp"])
    return close(group)

aiocoll.Group.close = report_and_close
sys.path.insert(0, "examples")
runpy.run_path("examples/train_digits.py", run_name="__main__")
"""


def test_the_main_job_trains_through_shared_memory(tmp_path):
    (script := tmp_path / "training.py").write_text(TRAINING)
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tests/old_glibc")}
    command = [sys.executable, "-m", "aiocoll", "run", "-n", "4", script]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "bit-identical on all 4 ranks: True" in done.stdout
    assert len(re.findall(r"bytes by shm and tcp: [1-9]\d+ 0$", done.stdout, re.MULTILINE)) == 4


def test_no_code_names_what_is_missing():
    patterns = [pattern for each in MISSING.values() for pattern in each]
    found = []
    for folder in "aiocoll", "benchmarks", "examples", "tests":
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                name = node.attr if isinstance(node, ast.Attribute) else node.name if type(node) is ast.alias else ""
                if name and any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
                    found.append(f"{path.relative_to(ROOT)}:{node.lineno}: {name}")
    assert not found
