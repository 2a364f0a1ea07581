"""One process that `aiocoll run` has started. It leads a session of its own."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass

from .signals import FOR_RANKS_ALONE


@dataclass(eq=False)
class RankProcess:
    number: int
    process: subprocess.Popen[bytes]
    member: bool  # false for a replacement until the job admits it, and for a rank that the job has left out

    def set_member(self, member: bool) -> None:
        self.member = member

    def signal(self, number: int, members: Iterable[int] = ()) -> None:
        """`members` are the pids in the job's group. One may be a child of this process, if that is only a wrapper."""
        own = self.process.pid
        for pid in {own, *members} if number in FOR_RANKS_ALONE else [-own]:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if pid < 0 or os.getsid(pid) == own:
                    os.kill(pid, number)

    def status(self) -> int:
        code: int = self.process.returncode
        return code if code > 0 else 128 - code

    def ending(self) -> str:
        code = self.process.returncode
        how = f"exited with status {code}" if code >= 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return f"rank {self.number} (pid {self.process.pid}) {how}"
