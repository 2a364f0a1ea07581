"""`examples/slurm.sbatch`, as it is, on a real Slurm cluster."""

import hosts as namespaces
import pytest
from jobs.recipes import EXAMPLES, TRAINING, all_step_with, endings, eventually, read, weights_of_one_process
from slurm import Slurm, needs_slurm

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), needs_slurm]


async def test_the_job_keeps_its_survivors_and_slurm_replaces_the_lost(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    with namespaces.Hosts(4) as hosts, Slurm(hosts, tmp_path) as slurm:  # three for the job, and one to spare
        await slurm.boot()
        await eventually(lambda: slurm.run("sinfo", "--noheader", "--format=%D %t").split() == ["4", "idle"])
        store = slurm.serve("aiocoll", "store", "--host", "0.0.0.0")
        arguments = "-n", 2, "train.py", "--checkpoint", "saved"
        job = slurm.run("sbatch", "--parsable", EXAMPLES / "slurm.sbatch", *arguments).strip()
        logs = {task: tmp_path / f"slurm-{job}_{task}.out" for task in (1, 2, 3)}

        def node_of(task):
            return int(slurm.run("squeue", "--noheader", "--format=%N", f"--jobs={job}_{task}").removeprefix("node"))

        def entries():
            return [read(log).count("entered") for log in logs.values()]

        await eventually(lambda: all_step_with(6, logs.values()))

        # A node loses power, with its batch script. So does the store, before Slurm has found another node.
        lost = node_of(1)
        slurm.power_off(lost, slurm.daemons[lost])
        await eventually(lambda: all_step_with(4, [logs[2], logs[3]]))
        store.kill()
        store.wait()
        slurm.serve("aiocoll", "store", "--host", "0.0.0.0")
        await eventually(lambda: entries() == [4, 2, 2] and all_step_with(6, logs.values()))
        assert node_of(1) != lost

        # Another is pre-empted, and comes back.
        slurm.run("scontrol", "requeue", f"{job}_3")
        await eventually(lambda: entries() == [4, 2, 4] and all_step_with(6, logs.values()))

        # The last is too, and gets a node again only after the job has finished.
        slurm.run("scontrol", "requeuehold", f"{job}_2")
        await eventually(lambda: all_step_with(4, [logs[1], logs[3]]) and read(logs[2]).count("] left\n") == 2)
        (tmp_path / "stop").touch()
        await eventually(lambda: len(endings(logs.values())) == 4)
        steps, _ = endings(logs.values())[0]
        (tmp_path / "stop").write_text(str(steps))
        slurm.run("scontrol", "release", f"{job}_2")
        states = "squeue", "--noheader", "--array", "--states=all", "--format=%T"
        await eventually(lambda: slurm.run(*states).split() == ["COMPLETED"] * 3)

    assert endings(logs.values()) == [(steps, weights_of_one_process(steps))] * 6
    assert entries() == [4, 4, 4]
