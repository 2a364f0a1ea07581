import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from aiocoll._net.credentials import find_credentials
from aiocoll._rendezvous.launchers import find_job
from aiocoll._store.registrations import EntryMode

PLAIN = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "a", "MASTER_PORT": "29500"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2", "PMIX_NAMESPACE": "job@1"}
SLURM = {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4", "SLURM_JOB_ID": "77", "SLURM_STEP_ID": "0"}


@pytest.fixture
def find(monkeypatch):
    def find(variables, method="env://", **options):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            return find_job(method, None, None, find_credentials(), **options)

    return find


@pytest.mark.parametrize(("text", "host"), [("::1", "::1"), ("[::1]", "::1"), ("LOCALHOST", "localhost"), ("a ", "a")])
def test_spellings_of_master_addr(find, text, host):
    target = find({**PLAIN, "MASTER_ADDR": text})
    assert (target.host, target.port, target.rank, target.size) == (host, 29500, 1, 2)


def test_arguments_win_and_the_token_stays_out_of_logs(monkeypatch):
    monkeypatch.setenv("RANK", "7")
    monkeypatch.setenv("AIOCOLL_TOKEN", "secret")
    target = find_job("tcp://[::1]:5", 0, 1, find_credentials())
    assert (target.host, target.port, target.rank, target.credentials.token) == ("::1", 5, 0, "secret")
    assert "secret" not in repr(target)


@pytest.mark.parametrize(
    ("change", "method", "complaint"),
    [
        *(({name: ""}, "env://", f"{name} is not set") for name in PLAIN),
        ({"RANK": "2"}, "env://", "out of range"),
        ({"RANK": "one"}, "env://", "RANK must be an integer"),
        ({"MASTER_PORT": "70000"}, "env://", "MASTER_PORT must be from"),
        ({"MASTER_ADDR": "a:1"}, "env://", "host alone"),
        ({}, "tcp://::1:5", r"tcp://\[::1\]:5"),
        ({}, "tcp://[::1]", "a host and a port"),
        ({}, "tcp://host", "a host and a port"),
        ({}, "file:///x", "init_method must be"),
    ],
)
def test_mistakes_are_named(find, change, method, complaint):
    with pytest.raises(ValueError, match=complaint):
        find({**PLAIN, **change}, method)


def test_a_newcomer_needs_no_rank(find):
    assert find({}, "tcp://a:1", way=EntryMode.JOIN).port == 1


def test_a_launcher_names_only_the_job_that_it_has_started(find):
    slurm = {**SLURM, "MASTER_ADDR": "a", "MASTER_PORT": "1"}
    assert find(slurm).name == find(slurm, way=EntryMode.JOIN).name == "slurm-77.0"
    assert find({**slurm, "RANK": "0", "WORLD_SIZE": "4"}).name == "slurm-77.0"
    assert find({**slurm, **PLAIN}).name == ""
    assert (
        find(slurm, "tcp://b:1", way=EntryMode.JOIN).name
        is find({**slurm, "SLURM_STEP_ID": ""}, way=EntryMode.JOIN).name
        is None
    )
    assert [find({**PLAIN, "TORCHELASTIC_RUN_ID": id}).name for id in ("none", "Run7")] == ["", "run7"]
    assert find({**slurm, "AIOCOLL_JOB": "a"}).name == "a" and find({**slurm, "AIOCOLL_JOB": "a"}, job="b").name == "b"


def test_mpirun_needs_an_address_only_across_hosts(find):
    local = {**OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
    assert find(local).host == "127.0.0.1"
    assert find(local).port != find({**local, "PMIX_NAMESPACE": "job@2"}).port
    spread = {**OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}
    assert find({**spread, "MASTER_ADDR": "a"}).host == "a"
    for variables in (spread, {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALNRANKS": "1"}):
        with pytest.raises(ValueError, match="MASTER_ADDR"):
            find(variables)


@pytest.mark.parametrize(("nodes", "host"), [("a,b", "a"), ("gpu[03-05,09],c1", "gpu03"), ("r[1,2]n[7-8]", "r1n7")])
def test_slurm_meets_on_the_first_node_of_the_step(find, nodes, host):
    variables = {**SLURM, "SLURM_STEP_NODELIST": nodes, "PMI_RANK": "3", "PMI_SIZE": "4"}
    target = find(variables)
    assert (target.host, target.rank, target.size) == (host, 3, 4)
    assert target.port != find({**variables, "SLURM_STEP_ID": "1"}).port


def test_an_explicit_address_bypasses_torchruns_agent(find):
    variables = {**PLAIN, "TORCHELASTIC_USE_AGENT_STORE": "True"}
    assert find(variables).foreign_store
    assert not find(variables, "tcp://a:1").foreign_store


WORKER = f"""
import asyncio, os, sys
from aiocoll._net.credentials import find_credentials
from aiocoll._rendezvous.launchers import find_job
from aiocoll._rendezvous.meeting import meet
sys.path.append({str(Path(__file__).parents[1])!r})
from control_support import a_peer

async def main():
    target = find_job("env://", None, None, find_credentials())
    for round in range(3):
        job_store, (peers, _) = await meet(target, 60, lambda *_: a_peer(port=round))
        assert [peer.port for peer in peers] == [round, round]
        if os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0" and round == 1:
            os._exit(1)
        await job_store.close()
    os.write(1, f"met as {{target.rank}}\\n".encode())

asyncio.run(main())
"""


@pytest.mark.parametrize("launcher", ["mpirun", "torchrun"])
def test_ranks_meet_again_and_again_under_a_real_launcher(launcher, tmp_path):
    program = shutil.which(launcher, path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
    if program is None:
        pytest.skip(f"no {launcher}")
    (script := tmp_path / "worker.py").write_text(WORKER)
    options = {
        "mpirun": ["-n", "2", sys.executable],
        "torchrun": ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"],
    }[launcher]
    open_mpi = ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "OMPI_MCA_rmaps_base_oversubscribe"]
    environment = {**os.environ, **dict.fromkeys(open_mpi, "1")}
    done = subprocess.run([program, *options, script], env=environment, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == ["met as 0", "met as 1"]


def test_a_job_is_on_one_host_only_if_its_launcher_says_so(find, monkeypatch):
    one_node = {**SLURM, "SLURM_STEP_NODELIST": "a", "SLURM_STEP_NUM_NODES": "1"}
    assert find(one_node).host == "127.0.0.1"
    assert find({**one_node, "AIOCOLL_INTERFACE": "eth0"}).host == "a"
    assert find({**one_node, "AIOCOLL_INTERFACE": "lo"}).one_host
    for variables in one_node, {**one_node, "MASTER_PORT": "5"}:  # a newcomer must look where the members meet
        assert find(variables, way=EntryMode.JOIN).host == find(variables).host
    assert not find({**one_node, **PLAIN, "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}).one_host
    for name, value in one_node.items():
        monkeypatch.setenv(name, value)
    assert not find_job("tcp://a:1", 0, 4, find_credentials()).one_host
    assert find_job("env://", 0, 4, find_credentials()).one_host
