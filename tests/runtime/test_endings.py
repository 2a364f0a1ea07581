"""However a process ends, it does not hang or crash, and its peers hear of it."""

import asyncio
import os
import signal
import socket

import pytest
from processes import finish, line, scripts

import aiocoll


async def beside(source, port, **env):
    """Rank 1 runs `source`; the test is rank 0."""
    opening = asyncio.ensure_future(aiocoll.init(f"tcp://127.0.0.1:{port}", rank=0, world_size=2, timeout=60))
    return opening, scripts(source, 2, port, ranks=[1], **env)


ENDINGS = {
    "a group left in a global": ("group = asyncio.run(aiocoll.init())", 0, "closed the group"),
    "an exception with no async with": ("group = asyncio.run(aiocoll.init()); 1 / 0", 1, "raised ZeroDivisionError"),
    "os._exit": ("group = asyncio.run(aiocoll.init()); os._exit(3)", 3, "is dead"),
    "a closed loop with work in flight": (
        """
        async def main():
            (await aiocoll.init()).send(np.ones(1 << 24), 0)
        asyncio.run(main())
        """,
        0,
        "unfinished",
    ),
    "a daemon thread in a blocking call": (
        """
        import threading
        group = asyncio.run(aiocoll.init())
        threading.Thread(target=group.blocking.recv_object, args=[0], daemon=True).start()
        while not group.stats()["calls_pending"]:
            pass
        """,
        0,
        "closed the group",
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
async def test_an_ending_is_prompt_and_heard(ending, port):
    source, status, news = ENDINGS[ending]
    opening, script = await beside(source, port)
    async with script as (process,), await opening as group:
        await finish(process, status)
        with pytest.raises(aiocoll.GroupError, match=news):
            await group.barrier()


async def test_a_daemon_thread_may_wake_in_the_engine_while_the_interpreter_exits(port):
    source = """
        import threading, time

        class SlowToGo:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)  # the fault itself: an exit that outlasts the thread's wait

        sys.modules["slow to go"] = SlowToGo()
        waits = map(aiocoll._engine.BackendQueue().wait, [0.01] * 10_000)
        threading.Thread(target=list, args=[waits], daemon=True).start()
    """
    async with scripts(source, 1, port) as (process,):
        assert await finish(process) == ""


@pytest.mark.parametrize("call", ["await group.all_reduce(x)", "group.blocking.all_reduce(x)"])
@pytest.mark.parametrize("run", ["asyncio.run", "aiocoll.run"])
async def test_ctrl_c_in_a_call_ends_the_rank_and_tells_its_peer(call, run, port):
    source = f"""
        async def main():
            async with aiocoll.init() as group:
                x = np.ones(1 << 20)
                print("calling")
                {call}
        {run}(main())
    """
    opening, script = await beside(source, port)
    async with script as (process,), await opening as group:
        assert await line(process) == "calling"
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in await finish(process, -signal.SIGINT)
        assert isinstance(await group.wait_broken(), aiocoll.AbortedError)


async def test_ctrl_c_in_init_frees_the_port(port):
    async with scripts("asyncio.run(aiocoll.init())", 2, port, ranks=[0]) as (process,):
        await (await aiocoll.connect_store("127.0.0.1", port)).close()
        process.send_signal(signal.SIGINT)
        await finish(process, -signal.SIGINT)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


async def test_a_forked_child_neither_harms_its_parent_nor_hides_its_death(port, transport):
    source = """
        group = asyncio.run(aiocoll.init())
        if os.fork() == 0:
            try:
                group.blocking.barrier()
            except RuntimeError as error:
                print(error)
            asyncio.run(group.close())
            sys.exit(0)
        assert os.wait()[1] == 0
        group.blocking.barrier()
        if os.fork() == 0:
            print(os.getpid())
        signal.pause()
    """
    opening, script = await beside(source, port, AIOCOLL_TRANSPORT=transport, PYTHONWARNINGS="ignore")
    async with script as (process,), await opening as group:
        assert "forked child" in await line(process)
        await group.barrier()
        orphan = int(await line(process))
        try:
            process.kill()
            assert "is dead" in str(await group.wait_broken())
        finally:
            os.kill(orphan, signal.SIGKILL)


LATE = {
    "blocking": "print(group.blocking.all_reduce(np.ones(1 << 21))[0])",
    "a new loop": "async def total(): return await group.all_reduce(np.ones(1 << 21))\n print(asyncio.run(total())[0])",
    "a new group": "print(asyncio.run(group.dup()).blocking.all_reduce(np.ones(1))[0])",
}


@pytest.mark.parametrize("register", ["atexit.register(late)", "weakref.finalize(atexit, late)"])
@pytest.mark.parametrize("call", LATE)
async def test_clean_up_registered_before_the_import_can_still_communicate(call, register, port):
    before = f"import atexit, weakref\ndef late():\n {LATE[call]}\n{register}\n"

    def wrap(_, *command):
        return *command[:-1], before + command[-1]

    async with scripts("group = asyncio.run(aiocoll.init())", 2, port, wrap=wrap, PYTHONWARNINGS="ignore") as ranks:
        assert [await finish(rank) for rank in ranks] == ["2.0\n"] * 2


async def test_a_torch_future_completes_in_late_clean_up(port):
    pytest.importorskip("torch")
    source = """
        import atexit, logging, torch, torch.distributed as dist, aiocoll.torch
        logging.getLogger("aiocoll").setLevel("ERROR")

        def total():
            if RANK:
                dist.recv(torch.ones(1), 0)
            future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
            if not RANK:
                dist.send(torch.ones(1), 1)
            print(future.wait()[0].item())

        atexit.register(total)
        dist.init_process_group("aiocoll")
        total()
    """
    async with scripts(source, 2, port) as ranks:
        assert [await finish(rank) for rank in ranks] == ["2.0\n2.0\n"] * 2


async def test_a_finalizer_that_runs_after_the_goodbye_is_told_so(port):
    source = """
        class Last:
            def __del__(self, write=os.write):
                try:
                    self.group.blocking.barrier()
                except RuntimeError as error:
                    write(1, str(error).encode())

        last = Last()
        last.group = asyncio.run(aiocoll.init())
    """
    async with scripts(source, 1, port) as (rank,):
        assert "closed" in await finish(rank)
