"""`examples/kubernetes.yaml`, as it is, with Kubernetes' own API server and controllers."""

import asyncio
import secrets

import hosts as namespaces
import pytest
from jobs.kubernetes import Kubernetes, needs_kubernetes
from jobs.recipes import EXAMPLES, TRAINING, all_step_with, endings, eventually, read, weights_of_one_process

pytestmark = needs_kubernetes

MANIFEST = (EXAMPLES / "kubernetes.yaml").read_text()
APPLY = "apply --validate=strict --warnings-as-errors --filename=-"
MISTAKES = [  # what is right, what is wrong, and what the server says
    ("backoffLimitPerIndex", "backoffLimitPerPod", 'unknown field "spec.backoffLimitPerPod"'),
    ("Indexed", "NonIndexed", "requires indexed completion mode"),
    ("TerminatingOrFailed", "Terminating", 'Unsupported value: "Terminating"'),
    ("metadata.labels[", "metadata.label[", "fieldPath"),
]


@pytest.fixture
async def cluster(tmp_path):
    with namespaces.Hosts(6) as hosts, Kubernetes(hosts, tmp_path) as cluster:
        await cluster.boot()
        yield cluster


async def test_the_api_server_takes_the_manifest_and_refuses_wrong_ones(cluster):
    for right, wrong, complaint in MISTAKES:
        refusal = cluster.kubectl(f"{APPLY} --dry-run=server", MANIFEST.replace(right, wrong), check=False)
        assert refusal.returncode and complaint in refusal.stderr
    assert cluster.kubectl(APPLY, MANIFEST).stdout.count(" created\n") == 4


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_the_job_keeps_its_survivors_and_kubernetes_replaces_the_lost(cluster, tmp_path):
    def named(prefix):
        return [name for name in cluster.pods if name.startswith(prefix)]

    def logs(*indexes):
        """Of the latest pod of each."""
        return [tmp_path / f"{(named(f'train-{index}-') or ['none'])[-1]}.log" for index in indexes]

    def conditions():
        return [each["type"] for each in cluster.get("job train")["status"].get("conditions", [])]

    (tmp_path / "train.py").write_text(TRAINING)
    cluster.kubectl(f"create secret generic train --from-literal token={secrets.token_hex(32)}")
    cluster.kubectl(APPLY, MANIFEST)
    async with asyncio.TaskGroup() as tasks:
        nodes = tasks.create_task(cluster.run_pods())
        await eventually(lambda: all_step_with(6, logs(0, 1, 2)))
        cluster.lose_node_of(*named("train-0-"))
        await eventually(lambda: all_step_with(4, logs(1, 2)))
        cluster.lose_node_of(*named("train-store-"))
        await eventually(lambda: all_step_with(6, logs(0, 1, 2)))
        (tmp_path / "stop").touch()
        await eventually(lambda: "SuccessCriteriaMet" in conditions())
        cluster.kubectl(f"delete pod {named('train-0-')[0]} --force")  # as happens once its node is deleted
        await eventually(lambda: "Complete" in conditions())
        nodes.cancel()

    (steps, _), *_ = ends = endings(logs(0, 1, 2))
    assert ends == [(steps, weights_of_one_process(steps))] * 6
    assert [len(named(f"train-{each}-")) for each in (0, 1, 2, "store")] == [2, 1, 1, 2]
    assert [read(log).count("entered") for log in logs(0, 1, 2)] == [2, 2, 2]
