import pytest
from control_support import clear_launcher_variables, reserve_port


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    clear_launcher_variables(monkeypatch)


@pytest.fixture
def port():
    with reserve_port() as sock:
        yield sock.getsockname()[1]
