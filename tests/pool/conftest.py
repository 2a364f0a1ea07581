import contextlib

import pytest

import aiocoll


@pytest.fixture
async def enter(port, request):
    """`await enter(role)` gives a new member of one pool, in this loop. The store is a separate one."""
    if "transport" in request.fixturenames:
        request.getfixturevalue("transport")  # which may set the token
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(aiocoll.serve_store("127.0.0.1", port))

        async def enter(role=None, **options):
            pool = await aiocoll.pool(f"tcp://127.0.0.1:{port}", role=role, **{"timeout": 60, **options})
            stack.push_async_callback(pool.close, timeout=0)
            return pool

        yield enter
