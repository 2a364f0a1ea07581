"""x86 orders memory so strictly that no test run on it shows a missing fence. So these read the code for aarch64."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ENGINE = Path(__file__).parents[2] / "aiocoll/_engine"
COMPILER = shutil.which("aarch64-linux-gnu-g++")

pytestmark = pytest.mark.skipif(COMPILER is None, reason="aarch64-linux-gnu-g++ is not installed")


def assembly(file, function):
    command = [COMPILER, "-std=c++20", "-O1", "-Wall", "-Werror", "-S", "-o-", "-I", ENGINE, ENGINE / file]
    text = subprocess.check_output(command, text=True)
    return re.search(rf"^_ZN\w*{function}\w*:$(.*?)\.cfi_endproc", text, re.DOTALL | re.MULTILINE)[1]


def test_a_borrower_reads_before_it_looks_for_a_recall():
    assert re.search(r"dmb\s+ish.*ldarb", assembly("links/shm_link.cpp", "ShmLink6intact"), re.DOTALL)


def test_a_borrower_says_that_it_writes_before_it_looks_for_a_recall():
    assert re.search(r"stlr\s.*ldarb", assembly("links/shm_link.cpp", "ShmLink10write_back"), re.DOTALL)


def test_a_lender_recalls_before_its_caller_can_write():
    assert re.search(r"stlrb.*dmb\s+ish\n", assembly("links/shm_link.cpp", "ShmTransport12recall_loans"), re.DOTALL)


def test_a_reduction_sets_the_floating_point_mode():
    assert re.search(r"msr\s+fpcr", assembly("collectives/runner.cpp", "Runner6reduce"))
