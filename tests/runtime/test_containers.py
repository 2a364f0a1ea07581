"""Ranks in containers: they may share a pid and a host's name, and have less processor time than they see cores."""

import asyncio
import os
import secrets
import subprocess
import sys
from pathlib import Path

import hosts
import pytest
from processes import finish, line, scripts

import aiocoll
from aiocoll._plans import pacing

needs_root = pytest.mark.skipif(not hosts.available(), reason="namespaces need root")

SPIN = """
    from aiocoll._runtime import runtime
    choose = runtime.choose_pacing
    runtime.choose_pacing = lambda *facts: print(os.getpid(), (pacing := choose(*facts)).longest_wait) or pacing

    async def main():
        async with aiocoll.init() as group:
            x = group.empty(1 << 20, int)
            x[:] = RANK
            for _ in range(3):  # the later ones are read from the peer's heap
                assert (await group.all_gather(x) == [[0], [1]]).all()
    asyncio.run(main())
"""


def in_pod(_, *command):
    return "unshare", "--pid", "--mount-proc", "--kill-child", *command


@needs_root
async def test_pods_that_each_have_pid_1_are_not_taken_for_one_process(port):
    async with scripts(SPIN, 2, port, wrap=in_pod) as ranks:
        for rank in ranks:
            pid, spin = (await finish(rank)).split()
            assert pid == "1" and float(spin) > 0


@needs_root
async def test_a_pod_that_claims_a_rank_which_another_holds_is_told(port):
    source = "group = asyncio.run(aiocoll.init(timeout=20)); print('formed'); signal.pause()"
    async with scripts(source, 2, port, wrap=in_pod) as ranks:
        assert [await line(rank) for rank in ranks] == ["formed"] * 2
        async with scripts(source, 2, port, ranks=[1], wrap=in_pod) as (rival,):
            assert "two processes claim rank 1" in await finish(rival, 1)


@needs_root
async def test_status_shows_a_waiting_pod_that_has_a_members_pid(port):
    source = "group = asyncio.run(aiocoll.join() if RANK else aiocoll.init()); signal.pause()"
    async with scripts(source, 1, port, ranks=range(2), wrap=in_pod), aiocoll.connect_store("127.0.0.1", port) as store:
        while not await store._client.queue():
            await asyncio.sleep(0.01)
        command, shown = [sys.executable, "-m", "aiocoll", "status", f"127.0.0.1:{port}"], ""
        while "1 rank" not in shown:
            shown = subprocess.check_output(command, text=True)
        assert "with pid 1 waits to be admitted" in shown


@pytest.fixture
def under_one_core():
    """Wraps a command to run below a cgroup with that quota."""
    name = f"aiocoll-{secrets.token_hex(4)}"
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    for controllers, file in ("cpu", "cpu.cfs_quota_us"), ("cpu,cpuacct", "cpu.cfs_quota_us"), ("", "cpu.max"):
        parent = Path("/sys/fs/cgroup", controllers, own.get(controllers, "/none")[1:])
        if controllers in own and os.access(parent, os.W_OK) and (parent / "cgroup.procs").exists():
            (outer := parent / name).mkdir()
            try:
                if (outer / file).exists():
                    (outer / file).write_text("100000")
                    (inner := outer / "inner").mkdir()
                    yield lambda _, *command: (
                        "sh",
                        "-c",
                        f'echo $$ > {inner}/cgroup.procs && exec "$@"',
                        "-",
                        *command,
                    )
                    return inner.rmdir()
            finally:
                outer.rmdir()
    pytest.skip("no cgroup with a CPU quota can be made here")


async def test_ranks_that_share_a_quota_spin_less(under_one_core, port):
    async with scripts(SPIN, 2, port, wrap=under_one_core) as ranks:
        for rank in ranks:
            assert 0 < float((await finish(rank)).split()[1]) < pacing.CROWDED.spin


def test_the_launcher_gives_out_no_more_threads_than_its_quota(under_one_core, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (script := tmp_path / "threads.py").write_text("import os; print(os.environ['OMP_NUM_THREADS'])")
    command = under_one_core(0, sys.executable, "-m", "aiocoll", "run", "-n", "1", script)
    assert subprocess.check_output(command, text=True) == "[0] 1\n"


V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw"
QUOTAS = {
    "a pod's own namespace": ("0::/", "/", V2, {"cpu.max": "150000 100000"}, 1.5),
    "no limit": ("0::/a", "/", V2, {"a/cpu.max": "max 100000"}, None),
    "a tighter one above": ("0::/a/b:c", "/", V2, {"a/cpu.max": "5000 10000", "a/b:c/cpu.max": "3 1"}, 0.5),
    "another's": ("0::/a", "/", V2, {"b/cpu.max": "1 1"}, None),
    "outside the mount": ("0::/a", "/b", V2, {"cpu.max": "1 1"}, None),
    "Docker on version 1": (
        "3:cpuset:/\n2:cpu,cpuacct:/docker/1f",
        "/docker/1f",
        V1,
        {"cpu.cfs_quota_us": "200000", "cpu.cfs_period_us": "100000"},
        2,
    ),
    "no limit on version 1": ("2:cpu:/", "/", V1, {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"}, None),
}


@pytest.mark.parametrize("case", QUOTAS)
def test_a_quota_is_found_wherever_the_cgroup_is_mounted(case, tmp_path):
    from aiocoll._base.machine import cpu_quota

    memberships, root, kind, files, cores = QUOTAS[case]
    assert cpu_quota(tmp_path) is None
    (tmp_path / "cgroup").write_text(memberships + "\n")
    mounts = f"1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:9 {root} {tmp_path}/my\\040fs rw shared:4 - {kind}\n"
    (tmp_path / "mountinfo").write_text(mounts)
    for name, text in files.items():
        (tmp_path / "my fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "my fs" / name).write_text(text)
    assert ((quota := cpu_quota(tmp_path)) and quota.cores) == cores
