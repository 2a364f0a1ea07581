"""Starts, watches, replaces and ends the processes of `aiocoll run`."""

import asyncio
import contextlib
import os
import secrets
import signal
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._control.addresses import LOOPBACK
from .._control.handshake import find_token, listen
from .._control.store_server import Server
from ..errors import StoreError
from .output import Output

FAILURE_GRACE = 2.0  # for the other ranks to notice a failure and print their own errors
SIGNAL_GRACE = 5.0  # between a signal that a rank can handle and SIGKILL

# Reads lists of process groups, and kills those of the last list when the launcher's end of the pipe closes.
# Unlike a parent-death signal, this also reaches the ranks' own children.
_REAPER = 'while read -r line; do live=$line; done; for group in $live; do kill -KILL "-$group"; done'


@dataclass(eq=False)
class _Rank:
    number: int
    process: subprocess.Popen[bytes]
    member: bool  # false for a replacement, until the job admits it

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def ending(self) -> str:
        code = self.process.returncode
        how = f"exited with status {code}" if code >= 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return f"rank {self.number} (pid {self.process.pid}) {how}"


class Job:
    def __init__(self, command: list[str], size: int, max_restarts: int, port: int = 0) -> None:
        self._command, self._size, self._max_restarts, self._port = command, size, max_restarts, port
        self._restarts = 0
        self._dismissed = False
        self._live: list[_Rank] = []
        self._output = Output()
        self._changed = asyncio.Event()
        self._failure: _Rank | None = None
        self._interrupt: int | None = None

    async def run(self) -> int:
        """Run the job to its end, and return the launcher's exit status. Cancelling kills the ranks."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGCHLD, self._reap)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
                loop.add_signal_handler(number, self._pass_on, number)
        token = find_token(None) or secrets.token_hex(16)
        try:
            server = Server(listen(LOOPBACK, self._port), token)
        except OSError as error:
            raise StoreError(f"cannot host the store on port {self._port}: {error}. Choose another --port.") from None
        server.state.on_card = self._note_admission
        self._environment = _environment(self._size, server.port, token)
        quiet = subprocess.DEVNULL
        with subprocess.Popen(
            _REAPER, shell=True, bufsize=0, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
        ) as self._reaper:
            for rank in range(self._size):
                self._start(rank)
            await self._supervise()
        await server.close()
        for number in (signal.SIGINT, signal.SIGTERM):  # the rest waits only for whoever reads our output
            loop.remove_signal_handler(number)
        self._output.drain()
        if self._failure is not None:
            self._output.say(self._failure.ending())
            code = self._failure.process.returncode
            return code if code > 0 else 128 - code
        return 0 if self._interrupt is None else 128 + self._interrupt

    async def _supervise(self) -> None:
        await self._until(lambda: self._ending() or not self._has_members())
        if self._failure is not None:
            await self._until(lambda: self._interrupt is not None or not self._has_members(), FAILURE_GRACE)
        if self._interrupt is None:
            self._signal(signal.SIGTERM)
        self._dismissed = True  # whoever ends from here on was told to
        await self._until(lambda: not self._live, SIGNAL_GRACE)
        self._signal(signal.SIGKILL)
        await self._until(lambda: not self._live)

    async def _until(self, condition: Callable[[], bool], timeout: float | None = None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    self._changed.clear()
                    await self._changed.wait()

    def _ending(self) -> bool:
        return self._failure is not None or self._interrupt is not None or self._dismissed

    def _has_members(self) -> bool:
        return any(rank.member for rank in self._live)

    def _start(self, number: int) -> None:
        environment = {**self._environment, "RANK": str(number), "LOCAL_RANK": str(number)}
        if self._restarts:
            environment.update(AIOCOLL_JOIN="1", AIOCOLL_RESTART=str(self._restarts))
        # In a session of its own a rank gets each signal once, from us, and can still read the terminal.
        process = subprocess.Popen(
            self._command,
            env=environment,
            stdin=None if number == 0 else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self._live.append(_Rank(number, process, member=not self._restarts))
        self._tell_reaper()
        assert process.stdout and process.stderr
        prefix = f"[{number:>{len(str(self._size - 1))}}] ".encode()
        self._output.relay(process.stdout, 1, prefix)
        self._output.relay(process.stderr, 2, prefix)

    def _tell_reaper(self) -> None:
        assert self._reaper.stdin
        with contextlib.suppress(BrokenPipeError):
            self._reaper.stdin.write(f"{' '.join(str(rank.process.pid) for rank in self._live)}\n".encode())

    def _reap(self) -> None:
        ended = [rank for rank in self._live if rank.process.poll() is not None]
        if not ended:
            return
        for rank in ended:
            rank.signal(signal.SIGKILL)  # whatever it left running
            self._live.remove(rank)
        self._tell_reaper()
        # Of ranks that end together, one that was killed is the likelier cause.
        for rank in sorted(ended, key=lambda rank: rank.process.returncode > 0):
            if rank.process.returncode and not self._ending():
                self._replace(rank)
        self._changed.set()

    def _replace(self, rank: _Rank) -> None:
        if self._restarts < self._max_restarts and self._has_members():
            self._restarts += 1
            message = f"{rank.ending()}; starting a replacement ({self._restarts} of {self._max_restarts})"
            asyncio.get_running_loop().run_in_executor(None, self._output.say, message)
            self._start(rank.number)
        elif rank.member or self._has_members():  # a newcomer to a job that has finished fails nothing
            self._failure = rank

    def _note_admission(self, card: dict[str, Any]) -> None:
        """Remembered, because a member that has closed its group has no card either, and must be left to finish."""
        if not card.get("waiting") and isinstance(card.get("pid"), int):
            with contextlib.suppress(OSError):
                session = os.getsid(card["pid"])
                for rank in self._live:
                    rank.member |= rank.process.pid == session

    def _pass_on(self, number: int) -> None:
        self._signal(number if self._interrupt is None else signal.SIGKILL)
        self._interrupt = self._interrupt or number
        self._changed.set()

    def _signal(self, number: int) -> None:
        for rank in self._live:
            rank.signal(number)


def _environment(size: int, port: int, token: str) -> dict[str, str]:
    inherited = dict(os.environ)
    for name in ("AIOCOLL_JOIN", "AIOCOLL_RESTART", "TORCHELASTIC_USE_AGENT_STORE"):  # an outer launcher's
        inherited.pop(name, None)
    return {
        "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // size)),
        **inherited,
        "PYTHONUNBUFFERED": "1",
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "AIOCOLL_RUN_PORT": str(port),  # tells aiocoll.torch that torch cannot bind it
        "AIOCOLL_TOKEN": token,
    }
