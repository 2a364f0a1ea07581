"""The processes that `aiocoll run` has started: starts them, signals them, and finds those that have ended."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from . import signals
from .output import Output

# Reads lists of process groups, and kills those of the last list when the launcher's end of the pipe closes.
# Unlike a parent-death signal, this also reaches the ranks' own children. A scheduler may signal every process.
_REAPER = (
    f"trap '' {' '.join(str(int(number)) for number in (*signals.ENDING, *signals.WARNINGS))}; "
    'while read -r line; do live=$line; done; for group in $live; do kill -KILL "-$group"; done'
)


@dataclass(eq=False)
class RankProcess:
    """One process of the job, which leads a session of its own."""

    number: int  # its RANK
    serial: int  # among all that this launcher has started
    process: subprocess.Popen[bytes]
    member: bool  # false for a replacement until the job admits it, and for a rank that the job has left out
    member_pid: int | None = None  # of its child, if it is only a wrapper
    is_forgotten: bool = False  # the job has gone on without it
    started: float = field(default_factory=time.monotonic)

    def admit(self, pid: int) -> None:
        self.member, self.member_pid, self.is_forgotten = True, pid, False

    def forget(self, left_out: bool) -> None:
        """Note that the job has gone on without it. One that closed its group by itself must be left to finish."""
        self.member, self.is_forgotten = self.member and not left_out, True

    def signal(self, number: int) -> None:
        own = self.process.pid
        for pid in {own, self.member_pid or own} if number in signals.FOR_RANKS_ALONE else [-own]:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if pid < 0 or os.getsid(pid) == own:
                    os.kill(pid, number)

    def status(self) -> int:
        code: int = self.process.returncode
        return code if code > 0 else 128 - code

    def name(self) -> str:
        return f"rank {self.number} (pid {self.process.pid})"

    def ending(self) -> str:
        code = self.process.returncode
        how = f"exited with status {code}" if code >= 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return f"{self.name()} {how}"


class Processes:
    def __init__(self, output: Output) -> None:
        self._output = output
        self.live: list[RankProcess] = []
        self.started = 0

    @contextlib.contextmanager
    def bound_to_launcher(self) -> Iterator[None]:
        """Kill the processes that still live when this block ends, or when the launcher is killed."""
        quiet = subprocess.DEVNULL
        with subprocess.Popen(
            _REAPER, shell=True, bufsize=0, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
        ) as self._reaper:
            yield

    def start(self, command: list[str], environment: dict[str, str], number: int, size: int, member: bool) -> None:
        # In a session of its own a rank gets each signal once, from us, and can still read the terminal.
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, env=environment, stdout=pipe, stderr=pipe, start_new_session=True)
        self.live.append(RankProcess(number, self.started, process, member))
        self.started += 1
        self._tell_reaper()
        assert process.stdout and process.stderr
        prefix = f"[{number:>{len(str(size - 1))}}] ".encode()
        self._output.relay(process.stdout, 1, prefix)
        self._output.relay(process.stderr, 2, prefix)

    def signal(self, number: int) -> None:
        for rank in self.live:
            rank.signal(number)

    def take_ended(self) -> list[RankProcess]:
        """Remove and return the processes that have ended. A killed one is the likelier cause, and comes first."""
        ended = [rank for rank in self.live if rank.process.poll() is not None]
        self._reap_orphans()
        for rank in ended:
            rank.signal(signal.SIGKILL)  # whatever it left running
            self.live.remove(rank)
        if ended:
            self._tell_reaper()
        return sorted(ended, key=lambda rank: rank.process.returncode > 0)

    def _tell_reaper(self) -> None:
        assert self._reaper.stdin
        with contextlib.suppress(BrokenPipeError):
            self._reaper.stdin.write(f"{' '.join(str(rank.process.pid) for rank in self.live)}\n".encode())

    def _reap_orphans(self) -> None:
        """Reap the orphans that a container's first process inherits."""
        with contextlib.suppress(ChildProcessError):
            while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if any(child.si_pid == rank.process.pid for rank in self.live):
                    return  # it has only just ended, and another SIGCHLD follows
                os.waitpid(child.si_pid, 0)
