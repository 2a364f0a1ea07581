"""The manual's commands keep a job alive, and private, through the loss of each machine, of the store, and of all."""

import re

import hosts as namespaces
import pytest
from control_support import until
from jobs.programs import all_reach

from aiocoll._elastic.checkpoint_files import list_files
from aiocoll._engine import HAS_TLS

pytestmark = pytest.mark.skipif(not HAS_TLS, reason="aiocoll was built without OpenSSL")

SECRET = b"not for the wire"
TRAINING = f"""
    async def main():
        state, size = {{"weights": np.zeros(64, int), "secret": np.frombuffer({SECRET!r} * 99, "uint8").copy()}}, None
        async with aiocoll.elastic(state, checkpoint=sys.argv[1], checkpoint_every=3, peer_timeout=2) as job:
            async for step in job.steps():
                async with step as group:
                    batch = np.random.default_rng(step.number).integers(1000, size=(12, 64))
                    gradient = await group.all_reduce((step.share(batch) ^ state["weights"]).sum(0))
                    await group.all_gather(state["secret"])
                    last = int(open("stop").read() or -1) if os.path.exists("stop") else 10**9
                    last = await group.all_reduce(np.array(last), "min")
                    await asyncio.sleep(0.02 * (group.size > 1))
                if step.committed:
                    state["weights"] = (state["weights"] + gradient) % 1009
                    if size != group.size:
                        print(f"size {{(size := group.size)}} at step {{step.number}}")
                    if job.step >= last:
                        break
        print("ended at", job.step, state["weights"].tobytes().hex())
    asyncio.run(main())
"""


@pytest.mark.parametrize("store_is", ["separate", "the first machine's"])
async def test_a_job_outlives_every_machine_and_its_store(store_is, programs, hosts):
    head = hosts.HUB if store_is == "separate" else 0
    script, where = programs.script(TRAINING), f"{hosts.address(head)}:{programs.port}"

    async def power_on(host):
        if host == hosts.HUB:
            return await programs.store("::", hosts.command(host))
        hosts.mend(host)
        options = "--store", where, "--job", "exp7", "--min-nodes", 2, "--max-restarts", "inf"
        return await programs.aiocoll("run", "-n", 2, *options, script, "saved", on=hosts.command(host))

    async def power_off(*lost):
        """No machine hears of it, then or later."""
        for host in lost:
            hosts.cut(host)
        for host in lost:
            await machines[host].kill()
            if namespaces.can_reset():
                hosts.reset(host)

    async def until_all_step_with(size, *present):
        return await all_reach(size, *(machines[host] for host in present for _ in range(2)))

    await programs.capture(hosts)
    store = await power_on(head) if head == hosts.HUB else None
    machines = [await power_on(host) for host in range(3)]
    await until_all_step_with(6, 0, 1, 2)
    for host in range(3):
        await power_off(host)
        await until_all_step_with(4, *{0, 1, 2} - {host})
        machines[host] = await power_on(host)
        reached = max(await until_all_step_with(6, 0, 1, 2))
    if store:
        await store.kill()
        await power_off(2)
        await until_all_step_with(4, 0, 1)
        machines[2], store = await power_on(2), await power_on(head)
        reached = max(await until_all_step_with(6, 0, 1, 2))
    assert not any("replacement" in machine.output for machine in machines)
    await until(lambda: any(step >= reached for step in list_files(programs.folder / "saved")))
    await power_off(0, 1, 2)
    if store:
        await store.kill()
        await power_on(head)
    machines = [await power_on(host) for host in range(3)]
    assert min(await until_all_step_with(6, 0, 1, 2)) >= reached
    programs.touch()
    (ending,) = set(re.findall("ended at .*", "".join([await each.finish() for each in machines])))
    (programs.folder / "stop").write_text(ending.split()[2])
    assert ending in await (await programs.aiocoll("run", script, "alone")).finish()
    capture = (programs.folder / "capture").read_bytes()
    assert len(capture) > 1 << 20 and SECRET not in capture and b"exp7" not in capture
