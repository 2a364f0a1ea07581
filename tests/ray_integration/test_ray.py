"""aiocoll on a real Ray node. Each driver is a Ray job of its own, and makes its own assertions."""

import re
from pathlib import Path

import pytest
from ray_integration.cluster import HEAD, Cluster, finish, needs_ray, needs_torch, read_until

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"

pytestmark = needs_ray


@pytest.fixture(scope="module")
def cluster():
    with Cluster(1) as cluster:
        cluster.start(HEAD, cpus=2)
        yield cluster


@pytest.mark.parametrize(
    "driver",
    [
        "init_needs_only_ranks",
        "the_store_takes_the_first_token_and_outlives_its_starters_placement_group",
        "runs_follow_each_other",
        "a_restarted_actor_mixes_no_runs_and_erases_no_state",
        "latecomers_start_no_second_job",
        "a_job_outlives_its_actors_and_its_store",
        "a_job_whose_tasks_all_die_resumes",
        "an_actor_that_was_left_out_comes_back_by_a_retry",
        "cancelling_ends_a_wait_or_a_part",
    ],
)
def test_ray_as_the_launcher(cluster, driver):
    assert "ray.get inside async actor" not in cluster.run(HERE / "launching.py", driver)


def test_ray_jobs_meet_only_by_name_and_the_users_status_command_shows_them(cluster):
    drivers = [cluster.spawn(HERE / "launching.py", "stay_in_pools", NAMESPACE="both") for _ in range(2)]
    for driver in drivers:
        read_until(driver, "entered")
    for driver in drivers:
        print(file=driver.stdin, flush=True)
        assert "members: 1 2" in read_until(driver, "members:")
    assert re.search(r'pool "shared" at \S+: 2 members', cluster.run("-m", "aiocoll", "status", "--timeout", 30))
    ask = "import ray; ray.init(); print('has', ray.get(ray.get_actor('store-both', 'aiocoll').token.remote()))"
    lent = re.search(r"^has (\w{64})$", cluster.run("-c", ask), re.MULTILINE)[1]
    assert not cluster.files_with_token(lent.encode())  # so it is not the user's own either
    for driver in drivers:
        finish(driver)


@needs_torch
def test_rays_collectives(cluster):
    cluster.run(HERE / "interfaces.py", "collectives")


@needs_torch
def test_a_failed_transfer_kills_no_actor_and_the_next_works(cluster):
    cluster.run(HERE / "interfaces.py", "transfers", RAY_rdt_fetch_fail_timeout_milliseconds="8000")


def test_the_pool_example(cluster):
    output = cluster.run(EXAMPLES / "ray_pool.py")
    assert "version 2: rewards [2.0, 2.0]" in output and "version 3: rewards [3.0, 3.0, 3.0]" in output


def test_the_elastic_example(cluster):
    output = cluster.run(EXAMPLES / "ray_elastic.py")
    assert "left, so the group's size is 2" in output
    assert float(re.search(r"one process's by (\S+)", output)[1]) < 1e-12


def test_stores_end_with_their_ray_jobs_and_the_token_is_in_none_of_rays_files(cluster):
    cluster.run(HERE / "launching.py", "until_no_store_is_left", NAMESPACE="last")
    assert cluster.files_with_token() == [cluster.token_file]
