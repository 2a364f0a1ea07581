"""Starts, watches, replaces and ends the processes of `aiocoll run`."""

import asyncio
import collections
import contextlib
import dataclasses
import os
import secrets
import signal
import subprocess
from collections.abc import Callable

from ..._base.machine import usable_cores
from ..._base.values import finite, name_ranks
from ..._net.addresses import LOOPBACK
from ..._net.credentials import find_credentials
from ..._net.sockets import listen
from ..._store.protocol import FINISHED
from ..._store.server import Server
from ...errors import StoreError
from . import signals
from .output import Output
from .rank_process import RankProcess

FAILURE_GRACE = 2.0  # for the other ranks to notice a failure and print their own errors
OUTSIDERS_GRACE = 5.0  # for processes that are no part of the job, and so have nothing to save
QUIET_GRACE = 2.0  # of the grace period passes before the launcher says whom it waits for

# Holds an entry point by which `import torch` moves torch's store off our port. torch 2.14 loads a backend's own entry
# point only after binding that, and one that was installed with the package would load us in every program.
# It is an `.egg-info` because a wheel's builder drops a `.dist-info`.
_TORCH_HOOK = os.path.join(os.path.dirname(__file__), "torch_hook")

# Reads lists of process groups, and kills those of the last list when the launcher's end of the pipe closes.
# Unlike a parent-death signal, this also reaches the ranks' own children. A scheduler may signal every process.
_REAPER = (
    f"trap '' {' '.join(str(int(number)) for number in (*signals.ENDING, *signals.WARNINGS))}; "
    'while read -r line; do live=$line; done; for group in $live; do kill -KILL "-$group"; done'
)


class Job:
    def __init__(self, command: list[str], size: int, max_restarts: int, port: int, grace: float) -> None:
        self._command, self._size, self._max_restarts, self._port = command, size, max_restarts, port
        self._grace = grace  # between a signal that a rank can handle and SIGKILL
        self._restarts = 0
        self._dismissed = self._killed = False
        self._live: list[RankProcess] = []
        self._members: dict[int, int] = {}  # the job's latest group: each process, and the rank's process above it
        self._losses: list[RankProcess] = []  # failures that count only if the job does not recover from them
        self._output = Output()
        self._changed = asyncio.Event()
        self._failure: RankProcess | None = None
        self._interrupt: int | None = None

    async def run(self) -> int:
        """Run the job to its end, and return the launcher's exit status. Cancelling kills the ranks."""
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)
        with signals.handling(self._pass_on):
            await self._serve()
        self._output.drain()  # which waits only for whoever reads our output
        return self._status()

    async def _serve(self) -> None:
        token = os.environ.get("AIOCOLL_TOKEN") or secrets.token_hex(16)
        # Only the program knows whether it encrypts, and this store never listens beyond loopback.
        credentials = dataclasses.replace(find_credentials(token), tolerant=True)
        try:
            self._server = server = Server(listen(LOOPBACK, self._port), credentials, self._note_members)
        except OSError as error:
            raise StoreError(f"cannot host the store on port {self._port}: {error}. Choose another --port.") from None
        self._environment = _environment(self._size, server.port, token)
        quiet = subprocess.DEVNULL
        with subprocess.Popen(
            _REAPER, shell=True, bufsize=0, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
        ) as self._reaper:
            for rank in range(self._size):
                self._start(rank)
            await self._supervise()
        await server.close()

    def _status(self) -> int:
        if self._failure is not None:
            self._output.say(self._failure.ending())
            return self._failure.status()
        if self._interrupt is not None:
            return 128 + self._interrupt
        for rank in self._losses:
            if rank.process.pid in self._members.values():
                self._output.say(f"{rank.ending()}, and the job did not recover from that")
                return rank.status()
        return 0

    async def _supervise(self) -> None:
        await self._until(lambda: self._ending() or not self._has_members())
        if self._failure is not None:
            await self._until(lambda: self._interrupt is not None or not self._has_members(), FAILURE_GRACE)
        self._output.outlive_reader()
        if self._interrupt is None:
            self._signal(signal.SIGTERM)
        self._signal(signal.SIGCONT)  # or a stopped rank would not get it
        self._dismissed = True  # whoever ends from here on was told to
        if await self._members_end_in_time():
            await self._until(lambda: not self._live, min(self._grace, OUTSIDERS_GRACE))
        self._kill()
        await self._until(lambda: not self._live)

    async def _members_end_in_time(self) -> bool:
        def members() -> str:
            return name_ranks(rank.number for rank in self._live if rank.member)

        await self._until(lambda: not self._has_members(), min(self._grace, QUIET_GRACE))
        if self._has_members() and self._grace > QUIET_GRACE:
            cause = f"{self._failure.ending()}; " if self._failure else ""
            self._say_soon(f"{cause}waiting up to {self._grace:g} s for {members()} to end")
            await self._until(lambda: not self._has_members(), finite(self._grace - QUIET_GRACE))
        if late := self._has_members():
            self._say_soon(f"the grace period of {self._grace:g} s ran out: killing {members()}. See --grace")
        return not late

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
            environment["AIOCOLL_RESTART"] = str(self._restarts)
        if self._members:  # until the job has formed, the others wait in init for a rank of this number
            environment["AIOCOLL_JOIN"] = "1"
        # In a session of its own a rank gets each signal once, from us, and can still read the terminal.
        process = subprocess.Popen(
            self._command,
            env=environment,
            stdin=None if number == 0 else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self._live.append(RankProcess(number, process, member=not self._members))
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
        self._reap_orphans()
        if not ended:
            return
        for rank in ended:
            rank.signal(signal.SIGKILL)  # whatever it left running
            self._live.remove(rank)
            if not rank.process.returncode:
                self._server.set(FINISHED, rank.number)
        self._tell_reaper()
        # Of ranks that end together, one that was killed is the likelier cause.
        for rank in sorted(ended, key=lambda rank: rank.process.returncode > 0):
            if rank.process.returncode and not self._ending():
                self._restart(rank)
            elif (
                self._interrupt
                and not self._killed
                and rank.process.returncode
                and rank.status() != 128 + self._interrupt
            ):
                self._say_soon(f"{rank.ending()} while the job was ending")  # so perhaps before it had saved
        self._changed.set()

    def _reap_orphans(self) -> None:
        """A container's first process inherits them."""
        with contextlib.suppress(ChildProcessError):
            while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if any(child.si_pid == rank.process.pid for rank in self._live):
                    return  # it has only just ended, and another SIGCHLD follows
                os.waitpid(child.si_pid, 0)

    def _restart(self, rank: RankProcess) -> None:
        spare = self._restarts < self._max_restarts
        if spare and self._has_members():
            self._restarts += 1
            self._losses.append(rank)
            self._say_soon(f"{rank.ending()}; starting a replacement ({self._restarts} of {self._max_restarts})")
            try:
                self._start(rank.number)
            except OSError as error:
                self._say_soon(f"cannot start the replacement: {error}")
                self._failure = rank
        elif not rank.member:
            self._say_soon(f"{rank.ending()}; it was no part of the job")
        elif spare and self._members:
            self._losses.append(rank)
            self._say_soon(f"{rank.ending()}, too late to be replaced")
        else:
            self._failure = rank

    def _note_members(self, members: list[int], left_out: list[int]) -> None:
        """A member that is in neither list has closed its group, and must be left to finish."""
        dropped = {self._session(pid) for pid in left_out}
        self._members = {pid: self._session(pid) for pid in members}
        sessions = set(self._members.values())
        for rank in self._live:
            if rank.process.pid in sessions:
                rank.set_member(True)
            elif rank.process.pid in dropped:
                rank.set_member(False)
                self._say_soon(f"the job goes on without rank {rank.number} (pid {rank.process.pid}), and will end it")
        self._changed.set()

    def _session(self, pid: int) -> int:
        with contextlib.suppress(OSError):
            return self._members.get(pid) or os.getsid(pid)
        return pid

    def _say_soon(self, message: str) -> None:
        """Off the loop, since a reader that has stalled must not stall the store."""
        asyncio.get_running_loop().run_in_executor(None, self._output.say, message)

    def _pass_on(self, number: int) -> None:
        if number in signals.ENDING:
            self._output.outlive_reader()
        # A second Ctrl-C is a person out of patience. Schedulers repeat SIGTERM, and do not mean that.
        if number == signal.SIGINT and self._interrupt is not None:
            self._say_soon("interrupted again: killing the ranks")
            self._kill()
        elif number != signal.SIGTSTP:
            self._signal(number)
        elif os.getpid() != 1:  # which cannot stop itself
            self._signal(signal.SIGSTOP)  # in a session of their own, the ranks would ignore SIGTSTP
            os.kill(os.getpid(), signal.SIGSTOP)
        if number in signals.ENDING:
            self._interrupt = self._interrupt or number
            self._changed.set()

    def _kill(self) -> None:
        self._killed = True
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        members = collections.defaultdict(list)
        for pid, session in self._members.items():
            members[session].append(pid)
        for rank in self._live:
            rank.signal(number, members[rank.process.pid])


def _environment(size: int, port: int, token: str) -> dict[str, str]:
    inherited = dict(os.environ)
    for name in ("AIOCOLL_JOIN", "AIOCOLL_RESTART", "TORCHELASTIC_USE_AGENT_STORE"):  # an outer launcher's
        inherited.pop(name, None)
    return {
        "OMP_NUM_THREADS": str(max(1, int(usable_cores() / size))),
        **inherited,
        "PYTHONPATH": os.pathsep.join(filter(None, [inherited.get("PYTHONPATH"), _TORCH_HOOK])),
        "PYTHONUNBUFFERED": "1",
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "AIOCOLL_RUN_PORT": str(port),  # which torch cannot bind
        "AIOCOLL_TOKEN": token,
    }
