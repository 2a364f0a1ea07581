from chaos import chaos


async def test_a_job_survives_seeded_faults():
    survived = await chaos(faults=14, seed=1)
    assert survived.total() == 14 and survived.keys() >= {"cancel", "kill", "stop"}
