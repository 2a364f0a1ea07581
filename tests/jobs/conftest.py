import hosts as namespaces
import pytest
from jobs.programs import Programs


@pytest.fixture
async def programs(tmp_path, port):
    async with Programs(tmp_path, port) as started:
        yield started


@pytest.fixture
def hosts():
    if not namespaces.available():
        pytest.skip("network namespaces need root and iproute2")
    with namespaces.Hosts(3) as made:
        yield made
