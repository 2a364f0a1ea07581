"""Ranks whose every TCP connection passes through the test, which can read and change it."""

import asyncio
import contextlib
import os

from control_support import reserve_port

import aiocoll

BEHIND, FRONT, STORE_FRONT = "127.0.0.1", "127.0.0.2", "127.0.0.3"


class Relay:
    """Forwards ports to the same of BEHIND. `alter(stream, data)` may change what passes."""

    def __init__(self):
        self.streams = []  # each direction of each connection
        self.alter = lambda _, data: data
        self._tasks = set()

    @contextlib.asynccontextmanager
    async def forwarding(self, front, port):
        async def serve(reader, writer):
            self._tasks.add(asyncio.current_task())
            with contextlib.closing(writer), contextlib.suppress(ConnectionError, asyncio.CancelledError):
                far_reader, far_writer = await asyncio.open_connection(BEHIND, port)
                with contextlib.closing(far_writer):
                    await asyncio.gather(self._pass_on(reader, far_writer), self._pass_on(far_reader, writer))

        with contextlib.closing(await asyncio.start_server(serve, front, port)):
            try:
                yield
            finally:
                for task in self._tasks:
                    task.cancel()
                await asyncio.gather(*self._tasks)

    async def _pass_on(self, reader, writer):
        self.streams.append(stream := bytearray())
        while data := await reader.read(1 << 20):
            writer.write(self.alter(stream, data))
            stream += data
            await writer.drain()
        writer.close()


@contextlib.asynccontextmanager
async def relayed_ranks(size, monkeypatch, **options):
    """Gives the relay and the groups."""
    monkeypatch.setenv("AIOCOLL_INTERFACE", BEHIND)
    monkeypatch.setenv("AIOCOLL_ENCRYPT", os.environ.get("AIOCOLL_ENCRYPT", "0"))  # a relay would turn it on
    relay = Relay()
    async with contextlib.AsyncExitStack() as stack:
        store, *ports = (stack.enter_context(reserve_port()).getsockname()[1] for _ in range(size + 1))
        for port in store, *ports:
            await stack.enter_async_context(relay.forwarding(STORE_FRONT if port == store else FRONT, port))
        await stack.enter_async_context(aiocoll.serve_store(BEHIND, store))
        options |= {"world_size": size, "transport": "tcp", "advertise": FRONT}
        groups = await asyncio.gather(
            *(
                aiocoll.init(f"tcp://{STORE_FRONT}:{store}", rank=rank, ports=port, **options)
                for rank, port in enumerate(ports)
            )
        )
        try:
            yield relay, groups
        finally:
            await asyncio.gather(*(group.close(timeout=0) for group in groups))
