"""Programs and commands as users start them, and what they print."""

import asyncio
import contextlib
import os
import re
import signal
import sys
import textwrap

PRELUDE = "import asyncio, os, signal, sys, time, numpy as np, aiocoll\n"
# It steps until the file `stop` is there, and says whenever its group's size changes.
COUNTER = """
    import ast

    async def main():
        state, size = {"total": np.zeros(1)}, None
        options = {"peer_timeout": 2, "timeout": 60, **ast.literal_eval(os.environ.get("OPTIONS", "{}"))}
        async with aiocoll.elastic(state, **options) as job:
            print(f"entered at step {job.step} with pid {os.getpid()}")
            async for step in job.steps():
                async with step as group:
                    while os.path.exists(f"hold-{os.getpid()}"):
                        time.sleep(0.01)
                    stop = await group.all_reduce(np.array(os.path.exists("stop")), "max")
                    await asyncio.sleep(0.01)
                if step.committed:
                    state["total"] += int(os.environ.get("INCREMENT", 1))
                    if size != group.size:
                        print(f"size {(size := group.size)} at step {step.number}")
                    if stop:
                        break
        print(f"ended with {state['total'][0] / job.step:g} a step")

    asyncio.run(main())
"""
LEAVING = COUNTER.replace(" as job:\n", " as job:\n            signal.signal(signal.SIGTERM, lambda *_: job.leave())\n")
CAPTURE = """
    import socket
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as wire, open("capture", "wb", 0) as file:
        wire.setsockopt(socket.SOL_SOCKET, 33, 64 << 20)  # SO_RCVBUFFORCE
        print("capturing")
        while True:
            packet, (_, _, kind, *_) = wire.recvfrom(1 << 17)
            if kind != socket.PACKET_OUTGOING:
                file.write(packet)
"""


class Program:
    def __init__(self, process):
        self.process, self.pid, self.output = process, process.pid, ""

    async def until(self, pattern):
        """The next line that matches."""
        while text := (await self.process.stdout.readline()).decode():
            self.output += text
            if found := re.search(pattern, text):
                return found
        raise AssertionError(f"it ended without {pattern!r}:\n{self.output[-3000:]}")

    async def finish(self, status=0):
        self.output += (await self.process.stdout.read()).decode()
        assert await self.process.wait() == status, self.output[-3000:]
        return self.output

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            self.process.send_signal(number)

    async def kill(self):
        self.signal(signal.SIGKILL)
        self.output += (await self.process.stdout.read()).decode()
        await self.process.wait()


class Programs(contextlib.AsyncExitStack):
    """They run in one folder, and meet at one port. Those that are left at the end are killed."""

    def __init__(self, folder, port):
        super().__init__()
        self.folder, self.port, self._scripts = folder, port, {}

    def script(self, source):
        name = self._scripts.setdefault(source, f"program{len(self._scripts)}.py")
        if not (path := self.folder / name).exists():
            path.write_text(PRELUDE + textwrap.dedent(source))
        return name

    async def command(self, *arguments, on=(), **variables):
        """Python with these arguments. `on` is what puts it on a host."""
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        pipes = {
            "stdin": asyncio.subprocess.PIPE,
            "stdout": asyncio.subprocess.PIPE,
            "stderr": asyncio.subprocess.STDOUT,
        }
        command = [*on, sys.executable, "-u", *map(str, arguments)]
        program = Program(await asyncio.create_subprocess_exec(*command, cwd=self.folder, env=environment, **pipes))
        self.push_async_callback(program.kill)
        return program

    async def start(self, source=COUNTER, *arguments, **variables):
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.port}
        return await self.command(self.script(source), *arguments, **address | variables)

    async def ranks(self, size, source=COUNTER, *arguments, **variables):
        return [await self.start(source, *arguments, RANK=rank, WORLD_SIZE=size, **variables) for rank in range(size)]

    async def aiocoll(self, *arguments, **options):
        return await self.command("-m", "aiocoll", *arguments, **options)

    async def store(self, host="127.0.0.1", on=()):
        store = await self.aiocoll("store", "--host", host, "--port", self.port, on=on)
        await store.until("listening")
        return store

    async def status(self):
        return await (await self.aiocoll("status", f"127.0.0.1:{self.port}", "--timeout", 30)).finish()

    async def capture(self, hosts):
        """All that crosses between the hosts goes to the file `capture`."""
        await (await self.start(CAPTURE, on=hosts.command(hosts.HUB))).until("capturing")

    def touch(self, name="stop"):
        (self.folder / name).touch()


async def all_reach(size, *programs):
    """The step at which each next has a group of this size."""
    return [int((await program.until(rf"size {size} at step (\d+)"))[1]) for program in programs]


async def all_end(programs, *members, increment=1):
    programs.touch()
    for member in members:
        assert f"ended with {increment} a step" in await member.finish()
