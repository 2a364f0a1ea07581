import contextlib
import os
import secrets

import pytest
from control_support import clear_launcher_variables, reserve_port

import aiocoll
from aiocoll._engine import HAS_TLS
from aiocoll._rendezvous import meeting

# Or in each of the thousands of processes that the tests start, NumPy's idle threads would spin for 0.1 s.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--encrypt", action="store_true", help="set AIOCOLL_ENCRYPT and a token for every test")


@pytest.fixture(autouse=True, scope="session")
def own_token(tmp_path_factory):
    """So that the tests neither need the user's, nor can enter the user's jobs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch, request):
    clear_launcher_variables(monkeypatch)
    if not HAS_TLS:  # so that the tests of several hosts can run
        monkeypatch.setenv("AIOCOLL_ENCRYPT", "0")
    if request.config.getoption("encrypt"):
        request.getfixturevalue("encrypted")


@pytest.fixture
def encrypted(monkeypatch):
    if not HAS_TLS:
        pytest.skip("aiocoll was built without OpenSSL")
    monkeypatch.setenv("AIOCOLL_ENCRYPT", "1")
    monkeypatch.setenv("AIOCOLL_TOKEN", secrets.token_hex(16))


@pytest.fixture
def port():
    with reserve_port() as sock:
        yield sock.getsockname()[1]


@pytest.fixture(params=["shm", "tcp", "tls"])
def transport(request):
    if request.param == "tls":
        request.getfixturevalue("encrypted")
    return "auto" if request.param == "shm" else "tcp"


@pytest.fixture
def place(monkeypatch):
    """`place("aabbb")` has the ranks of later groups share memory only with those of the same letter."""

    def place(hosts):
        async def meet(*args):
            job_store, (peers, rank) = await real(*args)
            placed = [peer.replace(neighbourhood=host) for peer, host in zip(peers, hosts, strict=True)]
            return job_store, meeting.Founding(placed, rank)

        monkeypatch.setattr(meeting, "meet", meet)

    real = meeting.meet
    return place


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
