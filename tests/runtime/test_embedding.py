"""The library is a guest in someone else's process."""

from processes import finish, scripts

PROGRAM = """
import asyncio, logging, signal, sys, threading

def settings():
    loggers = [logging.root, *(logging.getLogger(name) for name in list(logging.root.manager.loggerDict))]
    return (
        [signal.getsignal(number) for number in signal.valid_signals()],
        signal.pthread_sigmask(signal.SIG_BLOCK, []),
        signal.set_wakeup_fd(-1),
        asyncio.events._event_loop_policy,
        [(logger.name, logger.handlers, logger.level) for logger in loggers if logger.handlers or logger.level],
        sys.excepthook,
        threading.excepthook,
    )

async def main():
    before = settings()
    import aiocoll, numpy as np
    assert settings() == before
    async with aiocoll.init() as group:
        await group.all_reduce(np.ones(100_000))
        await group.agree(True)  # so that recovering cannot fail the peer's call
        group = await group.recover()
        await group.barrier()
        assert settings() == before
    assert settings() == before

asyncio.run(main())
"""


async def test_no_signal_handler_loop_policy_or_log_handler_is_installed(port, tmp_path):
    def without_prelude(rank, *command):
        return *command[:-1], PROGRAM

    async with scripts("", 2, port, wrap=without_prelude, AIOCOLL_TRACE=str(tmp_path)) as ranks:
        for rank in ranks:
            await finish(rank)
