import importlib.util
from pathlib import Path

import hosts
import pytest


@pytest.mark.skipif(importlib.util.find_spec("verl") is None, reason="verl is not installed")
def test_verl_finds_the_engine_and_updates_replicas_that_come_and_die():
    assert "updated 5 times" in hosts.run_with_ray(Path(__file__).with_name("verl_job.py"))
