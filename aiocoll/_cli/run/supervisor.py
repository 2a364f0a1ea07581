"""Decides when `aiocoll run` starts, replaces and ends its ranks.

A *round* starts all of them, with ranks that the store has agreed with the other machines. Within it they are replaced
one by one. Another round follows only if the whole job has failed.
"""

import asyncio
import contextlib
import enum
import os
import signal
import time
from collections.abc import Callable

from ..._base.launch import Launch
from ..._base.values import finite, name_ranks
from ..._net.addresses import show
from ..._store.registrations import JobOutcome, Phase, Round
from . import signals
from .backoff import Backoff
from .environment import environment
from .output import Output
from .processes import Processes, RankProcess
from .settings import Settings
from .store_link import StoreLink

FAILURE_GRACE = 2.0  # for ranks to notice a failure and print their own errors
OUTSIDERS_GRACE = 5.0  # for processes that are no part of the job, and so have nothing to save
QUIET_GRACE = 2.0  # of the grace period passes before the launcher says whom it waits for
FINISH_TIMEOUT = 4.0  # for the job's other ranks to finish too, so that the store can tell waiting machines
CASCADE_WINDOW = 30.0  # after a failure, within which those of other ranks are put down to it
_REPORT_AFTER, _POLL_INTERVAL = 5.0, 1.0


class _Shutdown(enum.IntEnum):
    """How far the launcher has gone to end this round's processes."""

    NOT_BEGUN, SIGNALLED, KILLED = range(3)


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._output, self._changed = settings, Output(), asyncio.Event()
        self._link = StoreLink(settings, self._on_briefing)
        self._processes, self._backoff = Processes(self._output), Backoff()
        self._phase, self._restarts, self._restarted_at = Phase.WAITING, 0, 0.0
        self._round: Round | None = None
        self._due: dict[int, asyncio.TimerHandle] = {}  # the replacements that wait, by local rank
        self._losses: list[RankProcess] = []  # failures that count only if the job does not recover from them
        self._finishers: list[RankProcess] = []  # members that have ended well: they have finished the job, or left it
        self._has_formed = self._has_been_member = self._has_warned = False
        self._shutdown = _Shutdown.NOT_BEGUN
        self._failure: tuple[str, int] | None = None  # what ends the job, and the status for it
        self._interrupt: int | None = None

    async def run(self) -> int:
        """Run the job to its end, and return the launcher's exit status. Cancelling kills the ranks."""
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)
        with signals.handling(self._pass_on):
            try:
                with self._processes.bound_to_launcher():
                    await self._serve()
            finally:
                self._knows_losses = self._link.in_touch  # only the store says which the job has recovered from
                await self._link.close()
        self._output.drain()  # which waits only for whoever reads our output
        return self._status()

    async def _serve(self) -> None:
        opening = asyncio.create_task(self._link.open())
        opening.add_done_callback(lambda _: self._changed.set())
        await self._until_reporting(opening.done, self._missing_store)
        if not opening.done():
            opening.cancel()
            await asyncio.wait([opening])
            return
        opening.result()
        while await self._next_round() and await self._run_round():
            pass
        if self._has_finished and not self._ending():
            await self._tell_of_finish()

    async def _tell_of_finish(self) -> None:
        link = self._link
        self._report(Phase.FINISHED)
        if self._settings.store:
            await self._until(
                lambda: link.outcome or not (self._has_finished and link.in_touch) or self._ending(), FINISH_TIMEOUT
            )

    @property
    def _has_finished(self) -> bool:
        return self._link.outcome is JobOutcome.FINISHED or any(not rank.is_forgotten for rank in self._finishers)

    def _status(self) -> int:
        if self._failure is not None:
            self._output.say(self._failure[0])
            return self._failure[1]
        if self._interrupt is not None:
            return 128 + self._interrupt
        for rank in self._losses if self._knows_losses else ():
            if rank.member and not rank.is_forgotten:
                self._output.say(f"{rank.ending()}, and the job did not recover from that")
                return rank.status()
        return 0

    async def _next_round(self) -> bool:
        """Wait for the other machines, and return whether there is a round to run."""
        link = self._link
        self._report(Phase.WAITING)

        def has_round() -> bool:
            return link.briefing.round not in (None, self._round)

        await self._until_reporting(lambda: has_round() or link.outcome or link.refusal, self._missing_machines)
        if link.refusal:
            raise link.refusal
        round = link.briefing.round
        # Its ranks are part of the job even if the other machines' have finished before it heard of the round.
        if round and has_round() and not (link.outcome and round.joins):
            self._round = round
            return not self._ending()
        if link.outcome is JobOutcome.FAILED:
            self._failure = "the job has failed on the other machines", 1
        elif link.outcome and not self._has_been_member:
            self._say_soon("the job has finished without this machine")
        return False

    async def _run_round(self) -> bool:
        """Start the ranks, supervise them to their end, and return whether another round is to follow."""
        assert self._round is not None
        self._has_formed, self._shutdown = self._round.joins, _Shutdown.NOT_BEGUN
        self._has_been_member |= not self._round.joins
        self._losses, self._finishers = [], []
        for local_rank in range(self._settings.size):
            self._start(local_rank)
        self._report(Phase.RUNNING)
        while not self._is_round_over():
            await self._until(self._is_round_over, _POLL_INTERVAL)
        again = not self._ending() and self._conclude_round()
        pause = max((timer.when() for timer in self._due.values()), default=0) - asyncio.get_running_loop().time()
        await self._end_processes()
        if again:
            await self._until(self._ending, max(0.0, pause))
        return again and not self._ending()

    def _is_round_over(self) -> bool:
        """Whether the job is ending, has lost a machine, or has no member left on this one and none to come."""
        if self._ending() or self._has_lost_machine():
            return True
        if self._has_members() or (self._due and not self._has_formed):
            return False
        if not (self._processes.live or self._due) or not self._has_formed:
            return True
        return self._link.briefing.running is False or (self._has_finished and not self._link.in_touch)

    def _has_lost_machine(self) -> bool:
        """Whether a machine was lost before the job formed. After that the ranks judge for themselves."""
        briefing = self._link.briefing
        return briefing.has_lost_machine and not (self._has_formed or self._has_finished)

    def _conclude_round(self) -> bool:
        """Note why it has ended, and return whether to wait for another."""
        if self._has_lost_machine():
            if self._restarts >= self._settings.max_restarts and not self._due:
                self._failure = "another machine of the job has failed, or is lost: see its output", 1
                return False
            self._restarts += not self._due
            self._say_soon("another machine of the job has failed, or is lost; starting the job again")
            return True
        if self._has_finished:
            return False
        if not (self._processes.live or self._due):  # they have left the job, were left out, or were never let in
            if self._losses and not self._finishers:
                self._failure = self._losses[-1].ending(), self._losses[-1].status()
            return False
        if self._losses:
            self._say_soon("no rank of the job is left; starting it again")
        return True

    async def _end_processes(self) -> None:
        processes = self._processes
        for timer in self._due.values():
            timer.cancel()
        self._due.clear()
        if self._failure is not None:
            await self._until(lambda: self._interrupt is not None or not self._has_members(), FAILURE_GRACE)
        if self._ending() or self._has_finished:
            self._output.outlive_reader()
        if self._interrupt is None:
            processes.signal(signal.SIGTERM)
        processes.signal(signal.SIGCONT)  # or a stopped rank would not get it
        self._shutdown = max(self._shutdown, _Shutdown.SIGNALLED)  # whoever ends from here on was told to
        if await self._members_end_in_time():
            await self._until(lambda: not processes.live, min(self._settings.grace, OUTSIDERS_GRACE))
        self._kill()
        await self._until(lambda: not processes.live)

    async def _members_end_in_time(self) -> bool:
        def members() -> str:
            return name_ranks(rank.number for rank in self._processes.live if rank.member)

        grace = self._settings.grace
        await self._until(lambda: not self._has_members(), min(grace, QUIET_GRACE))
        if self._has_members() and grace > QUIET_GRACE:
            cause = f"{self._failure[0]}; " if self._failure else ""
            self._say_soon(f"{cause}waiting up to {grace:g} s for {members()} to end")
            await self._until(lambda: not self._has_members(), finite(grace - QUIET_GRACE))
        if late := self._has_members():
            self._say_soon(f"the grace period of {grace:g} s ran out: killing {members()}. See --grace")
        return not late

    async def _until(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    self._changed.clear()
                    await self._changed.wait()

    async def _until_reporting(self, condition: Callable[[], object], why: Callable[[], str]) -> None:
        """Wait for `condition`, or for the launcher's end, and print `why` at growing intervals."""
        interval = _REPORT_AFTER
        while True:
            await self._until(lambda: condition() or self._ending(), interval)
            if condition() or self._ending():
                return
            self._say_soon(why())
            interval = min(2 * interval, 300.0)

    def _missing_store(self) -> str:
        where = f" at {show(*self._settings.store)}" if self._settings.store else ""
        return f"waiting for the store{where} ({self._link.retries.problem})"

    def _missing_machines(self) -> str:
        briefing, settings = self._link.briefing, self._settings
        job = f"job {settings.job!r}" if settings.job else "the job"
        if not self._link.in_touch:
            return f"waiting for the store at {show(*self._link.address)} to answer again"
        if briefing.running or briefing.active:
            return f"{job} has started on other machines; waiting until it has room and takes newcomers, or ends"
        return f"waiting for more machines: {briefing.waiting} of {settings.min_nodes} have come for {job}"

    def _ending(self) -> bool:
        return self._failure is not None or self._interrupt is not None

    def _has_members(self) -> bool:
        return any(rank.member for rank in self._processes.live)

    def _report(self, phase: Phase | None = None) -> None:
        self._phase, processes = self._phase if phase is None else phase, self._processes
        self._link.report(self._phase, self._round, processes.started, [rank.serial for rank in processes.live])

    def _launch(self, serial: int) -> Launch:
        assert self._round is not None
        round, tag = self._link.seen_from_here(self._round), f"{self._link.id}/{serial}"
        return Launch(
            *self._link.address, round.master_host, round.master_port, round.id, round.nodes, self._settings.job, tag
        )

    def _start(self, local_rank: int) -> None:
        """Start one process. Until the job has formed it is a member, since the others wait in `init` for its rank."""
        assert self._round is not None
        round, details = self._link.seen_from_here(self._round), self._launch(self._processes.started)
        variables = environment(self._settings, round, details, local_rank, self._restarts, self._has_formed)
        place = round.first_rank + local_rank, round.size
        self._processes.start(self._settings.command, variables, *place, member=not self._has_formed)

    def _reap(self) -> None:
        if not (ended := self._processes.take_ended()):
            return
        self._report()
        for rank in ended:
            if not rank.process.returncode and rank.member and self._shutdown is _Shutdown.NOT_BEGUN:
                self._finishers.append(rank)
                self._link.set(self._launch(rank.serial).finished_key, rank.number)
        for rank in filter(lambda rank: rank.process.returncode, ended):
            if self._shutdown is _Shutdown.NOT_BEGUN and not self._ending():
                self._on_failure(rank)
            elif self._interrupt and self._shutdown is not _Shutdown.KILLED and rank.status() != 128 + self._interrupt:
                self._say_soon(f"{rank.ending()} while the job was ending")  # so perhaps before it had saved
        self._changed.set()

    def _on_failure(self, rank: RankProcess) -> None:
        assert self._round is not None
        most, now = self._settings.max_restarts, time.monotonic()
        # Ranks that cannot recover fail with the first, and as under torchrun that is one restart.
        is_cascade = not self._has_formed and rank.started < self._restarted_at > now - CASCADE_WINDOW
        spare = is_cascade or self._restarts < most
        self._losses = [*(each for each in self._losses if not each.is_forgotten), rank]
        if spare and (self._has_members() or not self._has_finished):
            if not is_cascade:
                self._restarts, self._restarted_at = self._restarts + 1, now
            local_rank = rank.number - self._round.first_rank
            delay = self._backoff.delay(local_rank, now - rank.started)
            when = f" in {delay:g} s" * bool(delay)
            self._say_soon(f"{rank.ending()}; starting a replacement{when} ({self._restarts} of {most:.0f})")
            self._due[local_rank] = asyncio.get_running_loop().call_later(
                delay, self._start_replacement, local_rank, rank
            )
        elif not rank.member:
            self._say_soon(f"{rank.ending()}; it was no part of the job")
        elif spare and self._has_formed:
            self._say_soon(f"{rank.ending()}, too late to be replaced")
        else:
            self._failure = rank.ending(), rank.status()

    def _start_replacement(self, local_rank: int, failed: RankProcess) -> None:
        del self._due[local_rank]
        if not self._has_formed:
            failed.forget(left_out=False)  # its replacement takes its very place
        try:
            if not self._ending():
                self._start(local_rank)
        except OSError as error:
            self._say_soon(f"cannot start the replacement: {error}")
            self._failure = failed.ending(), failed.status()
        self._report()
        self._changed.set()

    def _on_briefing(self) -> None:
        briefing = self._link.briefing
        if briefing.has_other_command and self._settings.node_rank is None and not self._has_warned:
            self._has_warned = True
            self._say_soon(
                f"other machines take part in job {self._settings.job!r} with another command line. If theirs is "
                "another run, stop both, and give each its own --job"
            )
        if self._phase is Phase.RUNNING:
            self._has_formed |= bool(briefing.members)
            self._has_been_member |= bool(briefing.members)
        for rank in (*self._processes.live, *self._losses, *self._finishers):
            tag = f"{self._link.id}/{rank.serial}"
            if (left_out := briefing.departed.get(tag)) is not None:
                if left_out and not rank.is_forgotten and rank in self._processes.live:
                    self._on_left_out(rank)
                rank.forget(left_out)
            elif tag in briefing.members:
                rank.admit(briefing.members[tag])
        if self._phase is Phase.FINISHED and not self._has_finished:
            self._report(Phase.RUNNING)  # its ranks had only left
        self._changed.set()

    def _on_left_out(self, rank: RankProcess) -> None:
        def replace_if_hung() -> None:
            may_replace = self._restarts < self._settings.max_restarts and not self._ending()
            if may_replace and rank in self._processes.live and not rank.member:
                rank.signal(signal.SIGKILL)

        self._say_soon(f"the job goes on without {rank.name()}, and will end it")
        asyncio.get_running_loop().call_later(FAILURE_GRACE, replace_if_hung)

    def _say_soon(self, message: str) -> None:
        """Print a message off the loop, since a reader that has stalled must not stall the store."""
        asyncio.get_running_loop().run_in_executor(None, self._output.say, message)

    def _pass_on(self, number: int) -> None:
        if number in signals.ENDING:
            self._output.outlive_reader()
        # A second Ctrl-C asks to kill. Schedulers repeat SIGTERM, and do not mean that.
        if number == signal.SIGINT and self._interrupt is not None:
            self._say_soon("interrupted again: killing the ranks")
            self._kill()
        elif number != signal.SIGTSTP:
            self._processes.signal(number)
        elif os.getpid() != 1:  # which cannot stop itself
            self._processes.signal(signal.SIGSTOP)  # in a session of their own, the ranks would ignore SIGTSTP
            os.kill(os.getpid(), signal.SIGSTOP)
        if number in signals.ENDING:
            self._interrupt = self._interrupt or number
            self._changed.set()

    def _kill(self) -> None:
        self._shutdown = _Shutdown.KILLED
        self._processes.signal(signal.SIGKILL)
