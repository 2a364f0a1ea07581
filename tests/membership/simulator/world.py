"""One schedule: a job, the faults that befall it, and the wait until it is whole again."""

import collections
import dataclasses
import functools
import itertools
import random
from collections.abc import Callable

from aiocoll._membership import events, messages

from .checks import Checks, Violation, require
from .engine import Seat, View
from .network import TIMEOUT, Network
from .program import Process

SIZES = [2, *[3, 4, 5] * 10, *[2, 6, 7] * 4, *range(8, 17)]  # small groups find as much, and far faster
HARMLESS = ("pause", "reset", "blip", "cancel", "hold_gil", "newcomer")
LASTING = ("kill", "freeze", "cut", "one_way_cut", "partial_cut", "partition", "deafen", "mute", "stick", "quit")
FAULTS = (*HARMLESS, *LASTING, "kill", "kill", "partition", "newcomer")
# The steps of the protocol at which a fault may wait to befall the rank that takes them.
MOMENTS = {
    "any step": lambda action: not isinstance(action, events.Answer),
    "a verdict": lambda action: isinstance(action, events.Expel),
    "a call for votes": lambda action: _sends(action, messages.CastVotes),
    "a decision": lambda action: _sends(action, messages.Decision),
    "a proposal": lambda action: _sends(action, messages.Proposal),
    "an acceptance": lambda action: _sends(action, messages.FollowerState) and action.message.accepted,
    "a commit": lambda action: _sends(action, messages.Commit),
}
BRIEF = 1.5  # so that even all of a schedule's brief outages in a row are no silence
MOST_FAULTS, HORIZON = 4, 1000


def _sends(action, kind):
    return isinstance(action, events.Send) and isinstance(action.message, kind)


@dataclasses.dataclass(eq=False)
class Fuse:
    """Calls `effect` with the process that takes so many more steps of a kind, or with None in the end."""

    effect: Callable
    moment: str
    steps: int


class World:
    def __init__(self, seed, log=None, faults=None, size=None, workers=False):
        """With `workers`, about half of the processes do not vote, and some resign."""
        self.rng = rng = random.Random(seed)
        self.workers = workers
        self.commits = seed % 4 in (0, 3)  # its agreements are those of an elastic job's steps
        self.net, self.checks = Network(rng, log), Checks(self.commits)
        self.size, self.pace = size or rng.choice(SIZES), rng.choice([2, 5, 10])
        self.faults = faults or self.choose_faults()
        self.struck, self._reckless = [], self.size == 2 or rng.random() < 0.15
        self.calm, self.calm_at, self._pending, self._fuses = False, 0.0, len(self.faults), []
        self.views = {}
        self.begin()
        for fault in self.faults:
            self.net.after(rng.choice([0, 0, TIMEOUT]) + 4 * rng.random(), None, self._prepare, fault)

    def choose_faults(self):
        return self.rng.choices(FAULTS + ("resign",) * 4 * self.workers, k=self.rng.randint(1, MOST_FAULTS))

    def begin(self):
        first = self.views["group 0"] = View("group 0", [Process(self) for _ in range(self.size)], self.size)
        for process in first.processes:
            process.enter(Seat(process, first))

    def members(self):
        return [process for process in self.net.processes if process.alive and process.group]

    def waiting(self, members):
        """As in joining.py, a newcomer that cannot reach the others is not invited."""
        invited = []
        for each in self.net.processes:
            free = each.alive and not (each.group or each.forming or each.frozen)
            if free and not any(self.net.is_cut(each, other) for other in (*members, *invited)):
                invited.append(each)
        return invited

    def run(self):
        """Returns the last group's processes."""
        self.net.after(1, None, self._review)
        self.result = None
        while self.result is None:
            self.net.step()
        return self.result

    def _review(self):
        net, members = self.net, self.members()
        self.calm = not self._pending and net.now >= self.calm_at
        for view in {process.group.view for process in members}:
            self.checks.healthy(view)
        for process in members:
            if not process.frozen:
                process.check_timeout()
        active = [process for process in members if not (process.frozen or process.stuck)]
        paused = any(process.frozen and process not in self.checks.blamed for process in members)
        if self.calm and not paused and all(process.good_step >= self.calm_at for process in active):
            going_on = {process.group.view for process in active if process.group.view.successor is None}
            require(len(going_on) < 2, "two groups go on")
            require(active or self.checks.doomed, "no progress: the job has ended")
            is_quiet = not active or not (self.waiting(active) or any(process.forming for process in active))
            if is_quiet and self.may_end(active):
                self.result = active
        require(net.now < self.calm_at + HORIZON, "no progress:", *((each, each.doing) for each in active))
        net.after(1, None, self._review)

    def may_end(self, active):
        return True

    def on_exit(self, process, killed):
        if self.rng.random() < 0.3 and not self.calm:
            Process(self)

    def on_action(self, seat, action):
        if isinstance(action, events.Expel):
            self.checks.on_expel(seat, action.losses)
        for fuse in self._fuses:
            fuse.steps -= bool(MOMENTS[fuse.moment](action))
            if fuse.steps == 0:
                self.net.after(0, None, self._burn_out, fuse, seat.process)

    def _light(self, fuse, latest):
        self._fuses.append(fuse)
        self.net.after(latest, None, self._burn_out, fuse, None)

    def _burn_out(self, fuse, process):
        if fuse in self._fuses:
            self._fuses.remove(fuse)
            fuse.effect(process)

    def _prepare(self, fault):
        moment = self.rng.choice([None, None, None, *MOMENTS, "a commit"])
        if moment is None:
            return self._strike(fault, None)
        steps = self.rng.choice([1, self.rng.randint(1, self.size)])
        self._light(Fuse(functools.partial(self._strike, fault), moment, steps), 2 * TIMEOUT)
        if moment != "a verdict" and (members := self.members()):
            self.cancel(self.rng.choice(members), None)  # or the moment might never come

    def _strike(self, fault, victim):
        self._pending -= 1
        living = [process for process in self.net.processes if process.alive and (process.group or process.forming)]
        self.calm_at = max(self.calm_at, self.net.now)
        # Most schedules leave a healthy majority, since less can be asked of the others.
        spare = (len(living) - 1) // 2 - len(self.checks.blamed.intersection(living))
        if len(living) > 1 and (spare > 0 or fault in HARMLESS or self._reckless):
            victim = victim if victim in living else self.rng.choice(living[: self.rng.choice([2, None])])
            self.struck.append(fault)
            self.net.note("FAULT:", fault, "of", victim)
            getattr(self, fault)(victim, [process for process in living if process is not victim])

    def _for_a_while(self, blamed, undo):
        """About as long as `peer_timeout`, where the races are, or far longer, or for good."""
        self.checks.blamed.update(blamed)
        time = self.rng.choice([self.rng.uniform(0.8, 1.5) * TIMEOUT, self.rng.uniform(0.5, 3) * TIMEOUT, None])
        self.calm_at = max(self.calm_at, self.net.now + max(time or 0, 2.5 * TIMEOUT))
        if time and len(self.faults) > 1:  # half of the time, it ends as a verdict falls
            self._light(
                Fuse(lambda _: undo(), "a verdict", self.rng.choice([-1, self.rng.randint(1, self.size)])), time
            )

    def _cut(self, pairs, blamed, brief=False):
        def mend():
            self.net.note("mended:", *pairs)
            for pair in pairs:
                self.net.mend(*pair)

        self.net.note("cut:", *pairs)
        for pair in pairs:
            self.net.cut(*pair)
        self.net.after(BRIEF * self.rng.random(), None, mend) if brief else self._for_a_while(blamed, mend)

    def kill(self, victim, _):
        self.checks.blamed.add(victim)
        self.net.end(victim, killed=True)
        self.on_exit(victim, killed=True)

    def freeze(self, victim, _):
        self.net.freeze(victim)
        self._for_a_while([victim], lambda: self.net.wake(victim))

    def pause(self, victim, _):
        self.net.freeze(victim)
        self.net.after(BRIEF * self.rng.random(), None, self.net.wake, victim)

    def reset(self, victim, others):
        for other in others:
            self.net.reset(victim, other)

    def cut(self, victim, others):
        self.partial_cut(victim, [self.rng.choice(others)])

    def partial_cut(self, victim, others):
        others = self.rng.sample(others, self.rng.choice([1, min(2, len(others)), self.rng.randint(1, len(others))]))
        self._cut(_both_ways([victim], others), [victim, *others])

    def one_way_cut(self, victim, others):
        pair = tuple(self.rng.sample([victim, self.rng.choice(others)], 2))
        self._cut([pair], pair)

    def partition(self, victim, others):
        side = [victim, *self.rng.sample(others, self.rng.randint(0, max(0, len(others) // 2 - 1)))]
        self.cut_apart(side, [other for other in others if other not in side], side)

    def cut_apart(self, these, those, blamed):
        self._cut(_both_ways(these, those), blamed)

    def deafen(self, victim, others):
        self._cut([(other, victim) for other in others], [victim])

    def mute(self, victim, others):
        self._cut([(victim, other) for other in others], [victim])

    def blip(self, victim, others):
        self._cut(_both_ways([victim], others), [], brief=True)

    def cancel(self, victim, _):
        victim.python(victim.cancel)

    def hold_gil(self, victim, _):
        victim.hold_gil(time := self.rng.uniform(0, 2.5 * TIMEOUT))
        self.calm_at = max(self.calm_at, self.net.now + time)

    def stick(self, victim, _):
        """Its user makes no more calls."""
        self.checks.blamed.add(victim)
        victim.stuck = True
        self.calm_at = max(self.calm_at, self.net.now + TIMEOUT)

    def quit(self, victim, _):
        """Its user closes the group after the next answer."""
        self.checks.blamed.add(victim)
        victim.quits = True
        self.calm_at = max(self.calm_at, self.net.now + TIMEOUT)

    def resign(self, victim, _):
        """Its user leaves an elastic job, at any moment."""
        self.checks.blamed.add(victim)
        victim.python(victim.resign)
        self.calm_at = max(self.calm_at, self.net.now + TIMEOUT)

    def newcomer(self, *_):
        Process(self)


def _both_ways(these, those):
    return [*itertools.product(these, those), *itertools.product(those, these)]


def explore(seeds, kind=World, **focus):
    """Returns how often each fault and each size came. A failure is run again, to tell its events."""
    seen = collections.Counter()
    for seed in seeds:
        world = kind(seed, **focus)
        try:
            world.run()
        except Exception as error:
            log = []
            try:
                kind(seed, log, **focus).run()
            except Exception:
                raise Violation("\n".join([*log, f"seed {seed}: {error!r}"])) from error
        survival = "no healthy majority" if world.checks.doomed else "a healthy majority, which survived"
        seen.update([*(f"fault {fault}" for fault in world.struck), f"{world.size:2} ranks", survival])
        seen.update(world.checks.seen)
    return seen
