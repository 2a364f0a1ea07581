"""hosts.py itself, where a fault would break other tests at random."""

import subprocess
import sys
from pathlib import Path

import hosts as namespaces
import pytest

BYSTANDERS = """
import hosts, pathlib, socket
pathlib.Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("40000 40199")  # so that source ports are shared
server = socket.create_server(("127.0.0.1", 9000), backlog=120)
others = [socket.create_connection(server.getsockname()) for _ in range(120)]
for _ in range(30):
    hosts.can_reset()
print(sum(bool(each.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)) for each in others))
"""


@pytest.mark.skipif(not namespaces.available(), reason="network namespaces need root and iproute2")
def test_asking_whether_connections_can_be_reset_resets_no_other():
    with namespaces.Hosts(1) as hosts:
        command = hosts.command(0, sys.executable, "-c", BYSTANDERS)
        assert int(subprocess.check_output(command, cwd=Path(__file__).parent)) == 0
