import asyncio
import contextlib
import sys
import textwrap
from pathlib import Path

import pytest
from control_support import clear_launcher_variables

PRELUDE = f"""
import asyncio, os, signal, subprocess, sys, time
from aiocoll._net.credentials import find_credentials
from aiocoll._rendezvous.launchers import find_job
from aiocoll._rendezvous.meeting import meet
sys.path.append({str(Path(__file__).parents[1])!r})
from control_support import a_peer
rank, joining = int(os.environ["RANK"]), "AIOCOLL_JOIN" in os.environ
async def arrive():
    return (await meet(find_job("env://", None, None, find_credentials()), 100, lambda *_: a_peer()))[0]
"""


@pytest.fixture
async def launch(tmp_path, monkeypatch):
    clear_launcher_variables(monkeypatch)
    processes = []

    async def launch(source, *options, program=None):
        name = f"job{len(processes)}"
        processes.append(None)
        (tmp_path / f"{name}.py").write_text(PRELUDE * ("rank" in source) + textwrap.dedent(source))
        command = ["-m", "aiocoll", "run", *(options or ["-n", "2"]), *(program or [f"{name}.py"])]
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(sys.executable, *command, cwd=tmp_path, stdout=pipe, stderr=pipe)
        processes.append(process)
        return process

    yield launch
    for process in filter(None, processes):
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()
