"""What a terminal or a scheduler means by each signal that it sends to `aiocoll run`."""

import asyncio
import contextlib
import signal
from collections.abc import Callable, Iterator
from signal import SIGALRM, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGURG, SIGUSR1, SIGUSR2, SIGXCPU

ENDING = (SIGINT, SIGTERM, SIGHUP, SIGQUIT)
# The job goes on. Slurm's --signal can name any of these, LSF warns with SIGURG, and Grid Engine with SIGXCPU.
WARNINGS = (SIGUSR1, SIGUSR2, SIGURG, SIGXCPU, SIGALRM, signal.SIGWINCH, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1))
# These spare a rank's children. A data loader's would die of them, and make their rank raise before it has saved.
FOR_RANKS_ALONE = frozenset([SIGTERM, *WARNINGS])
HANDLED = (*ENDING, *WARNINGS, SIGTSTP, SIGCONT)


@contextlib.contextmanager
def handling(handler: Callable[[int], None]) -> Iterator[None]:
    """Handle the signals within a block. Afterwards one that ends jobs ends this process, and a warning does not."""
    loop = asyncio.get_running_loop()
    for number in HANDLED:
        if number != SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
            loop.add_signal_handler(number, handler, number)
    try:
        yield
    finally:
        for number in (*ENDING, SIGTSTP):
            loop.remove_signal_handler(number)
