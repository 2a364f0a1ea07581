from service_chaos import chaos


async def test_a_pool_and_its_keyed_calls_survive_seeded_faults():
    survived, checked = await chaos(faults=8, seed=1)
    assert survived.keys() >= {"kill", "stop", "hang", "store"} and all(checked.values())
