import argparse
import json
import subprocess
import sys

import pytest
from control_support import clear_launcher_variables

from aiocoll import Group
from aiocoll._cli import bench
from aiocoll._cli.bench.rank import Settings, report
from aiocoll.testing import run_in_loop


@pytest.fixture
def command(monkeypatch):
    clear_launcher_variables(monkeypatch)

    def command(*arguments):
        parser = argparse.ArgumentParser()
        bench.add_parser(parser.add_subparsers())
        args = parser.parse_args(["bench", *arguments])
        return args.handler(args)

    return command


def test_sizes_are_read_as_people_type_them():
    assert bench.sizes("8, 64k,1 MiB,16M,1.5KB,2g,12 B") == [8, 1 << 16, 1 << 20, 1 << 24, 1536, 1 << 31, 12]
    assert bench.sizes("1k..32k") == [1024, 4096, 16384, 32768]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *((["--sizes", text], "not a size") for text in ("", "0", "8,", "1x", "8..", "1e3")),
        (["--sizes", "1M..1k"], "must go up"),
        (["all_reduc"], "no such collective"),
        (["--dtype", "float33"], "float33"),
        (["--dtype", "object"], "not a type of number"),
        (["--dtype", "int32", "--op", "avg"], "not defined for dtype int32"),
        ([], "give -n"),
    ],
)
def test_bad_arguments_are_explained(command, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        command(*arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("size", "dtype", "op"),
    [(1, "float32", "sum"), (3, "bfloat16", "avg"), (3, "uint8", "bxor"), (2, "float16", "prod"), (4, "int64", "min")],
)
async def test_every_collective_is_checked_and_has_its_bus_bandwidth(capsys, size, dtype, op):
    assert await run_in_loop(report, size, Settings(bench.COLLECTIVES, [1, 5000], dtype, op, 0.001, "-")) == [0] * size
    rows = json.loads(capsys.readouterr().out)["results"]
    assert {row["collective"] for row in rows} == set(bench.COLLECTIVES)
    share = (size - 1) / size
    factors = {"all_reduce": 2 * share, "broadcast": 1, "reduce": 1, "send_recv": 1}
    for row in rows:
        assert row["correct"]
        assert row["algbw_gb_s"] == pytest.approx(row["bytes"] / row["time_us"] / 1000)
        assert row["busbw_gb_s"] == pytest.approx(row["algbw_gb_s"] * factors.get(row["collective"], share))


async def test_a_wrong_result_off_the_root_fails_every_rank(monkeypatch, capsys):
    monkeypatch.setattr(Group, "broadcast", lambda group, x: group.barrier())
    assert await run_in_loop(report, 2, Settings(["broadcast"], [4096], "float32", "sum", 0.001, None)) == [1, 1]
    assert "WRONG" in capsys.readouterr().out


def test_it_starts_its_own_ranks(command, capfd):
    assert command("-n", "2", "--sizes", "8,4k", "--millis", "1", "--json") == 0
    result = json.loads(capfd.readouterr().out)
    assert (result["version"], result["ranks"], [row["bytes"] for row in result["results"]]) == (1, 2, [8, 4096])


def test_it_runs_under_a_launcher(tmp_path):
    inner = ["-m", "aiocoll", "bench", "all_gather", "--sizes", "1k", "--millis", "1", "--json", tmp_path / "out"]
    table = subprocess.check_output([sys.executable, "-m", "aiocoll", "run", "-n", "2", *inner], text=True)
    assert table.count("all_gather") == 1
    assert json.loads((tmp_path / "out").read_text())["results"][0]["bytes"] == 1024
