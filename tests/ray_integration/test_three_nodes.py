"""A Ray cluster of three nodes, which share no home, loses one and gains another while it trains."""

import re
from pathlib import Path

from ray_integration.cluster import HEAD, Cluster, finish, needs_ray, needs_torch, read_until

# So that Ray gives a lost node up in seconds, and not in a minute.
QUICK = {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "2000"}


@needs_ray
@needs_torch
def test_the_job_ends_with_one_processs_weights():
    with Cluster(4, **QUICK) as cluster:
        for host in HEAD, 1, 2:
            cluster.start(host, cpus=1)
        driver = cluster.spawn(Path(__file__).with_name("three_nodes.py"))
        read_until(driver, "stepping with 3")
        cluster.kill(1)
        read_until(driver, "stepping with 2")
        cluster.start(3, cpus=1)
        endings = re.findall(r"^(\S+) (ended at .*)", finish(driver), re.MULTILINE)
        print(*map(" ".join, endings), sep="\n")
        assert [node for node, _ in endings] == [cluster.hosts.address(host) for host in (HEAD, 2, 3)]
        (ending,) = {ending for _, ending in endings}
        assert re.findall(r"\((\d), \d+\)", ending) == ["3", "2", "3"]
        assert cluster.files_with_token() == [cluster.token_file]
