import pytest
from control_support import clear_launcher_variables, reserve_port

from aiocoll._rendezvous import meeting


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    clear_launcher_variables(monkeypatch)


@pytest.fixture
def port():
    with reserve_port() as sock:
        yield sock.getsockname()[1]


@pytest.fixture(params=["auto", "tcp"], ids=["shm", "tcp"])
def transport(request):
    return request.param


@pytest.fixture
def place(monkeypatch):
    """`place("aabbb")` has the ranks of later groups share memory only with those of the same letter."""

    def place(hosts):
        async def meet(*args):
            job_store, peers = await real(*args)
            return job_store, [peer.replace(neighbourhood=host) for peer, host in zip(peers, hosts, strict=True)]

        monkeypatch.setattr(meeting, "meet", meet)

    real = meeting.meet
    return place
