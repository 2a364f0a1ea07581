"""A process that steps, agrees, admits and recovers as the tutorial does, and the work that a draft takes."""

from aiocoll._membership import events
from aiocoll._membership.messages import ProposedView

from .checks import require
from .engine import Seat, View
from .network import TIMEOUT

FORMING_TIMEOUT, OP_TIMEOUT, RECOVER_TIMEOUT = TIMEOUT, 60, 200


class Process:
    min_size, has_arbiter = 1, False

    def __init__(self, world):
        self.world, self.net, self.rng = world, world.net, world.rng
        self.name, self.phase = f"process {len(self.net.processes)}", self.rng.random()
        self.alive, self.frozen, self.held = True, 0, []
        self.stuck = self.quits = False
        self.voting = not world.workers or self.rng.random() < 0.5
        self.seats, self.group, self.forming = [], None, None
        self.doing = None  # the call that it waits in
        self.good_step = -1.0  # when the last step began that counted
        self._python_free = 0.0
        self.net.add(self)

    def __repr__(self):
        return self.name

    def python(self, callback):
        self._python_free = max(self._python_free, self.net.now + self.net.delay() / 4)
        self.net.at(self._python_free, self, callback)

    def hold_gil(self, time):
        """For what comes from now on."""
        self._python_free = max(self._python_free, self.net.now + time)

    def on_contact(self, peer, contact):
        for seat in self.seats:
            if peer in seat.view.processes:
                seat.on_contact(seat.view.processes.index(peer), contact)

    def on_reset(self, peer):
        for seat in self.seats:
            if peer in seat.view.processes:
                seat.on_reset(seat.view.processes.index(peer))

    # The user's program.

    def enter(self, seat):
        self.group, self.forming, self.admissions, self.steps = seat, None, 0, 0
        self._next(self._step)

    def _next(self, call):
        self.doing = token = object()

        def go():
            if self.doing is token and not self.stuck:
                self.net.note(self, "calls", call.__name__)
                call()

        self.net.after(self.world.pace * self.rng.random(), self, self.python, go)

    def _step(self):
        seat, self.step_began = self.group, self.net.now
        self.steps += 1
        for _ in range(1 + (self.steps % 3 == 2)):  # every third step has two agreements in flight
            ok = self.rng.random() > (1 if seat.broken else 0 if self.world.calm else 0.02) / seat.size
            seat.agreements = number = seat.agreements + 1
            seat.view.votes[number][seat.rank] = ok
            self.doing = "agree", number
            seat.feed(events.Voted(ok, 0 if self.world.commits else None))
            seat.start(ok, number, lambda answer, number=number: self._on_tallied(seat, number, answer))

    def _on_tallied(self, seat, number, answer):
        self.world.checks.on_answer(seat, number, answer)
        for earlier in range(seat.machine._voter.decided + 1, number + 1):
            seat.feed(events.Tallied(earlier, seat.tallies[earlier], True))

    def _on_answer(self, seat, number, answer):
        if seat is self.group and self.doing == ("agree", number):
            if self.quits:
                return seat.python(self.leave, "its work is done")
            if answer and not seat.broken:
                self.good_step = self.step_began
            answer &= not seat.broken or self.rng.random() < 0.3  # a broken group may agree again before it recovers
            self._next((self._admit if self.steps % 2 else self._step) if answer else self._recover)

    def _admit(self):
        seat, self.doing = self.group, "admit"
        self.admissions += 1
        if seat.broken:
            return self._next(self._recover)
        seat.start(
            seat.rank != 0 or not self.world.waiting(seat.view.processes),
            None,
            lambda nobody: self._on_met(seat, nobody),
        )

    def _on_met(self, seat, nobody_waits):
        if seat is not self.group or self.doing != "admit":
            return
        if nobody_waits:
            return self._next(self._step)
        self.doing = "admission"
        seat.feed(events.Admitting(self.admissions))

    def on_broken(self, seat):
        if seat is self.group and self.doing in ("admit", "admission"):
            self._next(self._recover)

    def _recover(self, greedy=True):
        seat, self.doing = self.group, "recover"
        seat.abort()
        greedy = greedy and not self.world.calm and self.rng.random() < 0.1 / seat.size
        self._wait = wait = object()

        def later(delay, callback):
            self.net.after(delay, self, seat.python, lambda: self._wait is wait and callback())

        def overdue():
            seat.feed(events.RecoverTimedOut())
            late, living = seat.machine.absentees(None), seat.machine._verdicts.living()
            if is_short := len(living) - len(late) < max(seat.view.processes[rank].min_size for rank in living):
                self.world.checks.blamed.update(seat.view.processes)
            if is_short or late:
                self.leave("too few came in time")
            later(RECOVER_TIMEOUT, overdue)

        later(5, lambda: seat.feed(events.RollCall()))
        later(RECOVER_TIMEOUT, overdue)
        if greedy:  # it asks for a newcomer, and then does without
            later(8, lambda: self._recover(greedy=False))
        invite = not (self.world.commits and seat.view.members < seat.size and self.steps < 2)  # as a job does
        seat.feed(events.Recovering(seat.size + 1 if greedy else self.min_size, invite))

    def cancel(self):
        """Or time out: either breaks the group, and takes back the vote if it can."""
        if (seat := self.group) is None or self.doing == "recover":
            return
        seat.abort()
        if isinstance(self.doing, tuple):
            for number in range(seat.machine._voter.decided + 1, self.doing[1] + 1):
                if number in seat.tallies:
                    seat.feed(events.Tallied(number, seat.tallies[number], number + 1 in seat.tallies))
                seat.feed(events.Withdrew(number))
                if not seat.machine.has_cast(number) and seat.view.votes[number][seat.rank]:
                    seat.view.withdrawn[number].add(seat.rank)
                    seat.view.votes[number][seat.rank] = False
        self._next(self.rng.choice([self._recover, self._step]))

    def resign(self):
        if self.group:
            self.doing = None
            self.leave("it has resigned")

    def check_timeout(self):
        waits = isinstance(self.doing, tuple) or self.doing == "admit"
        if waits and self.net.now - self.step_began > OP_TIMEOUT:
            self.cancel()
            self._next(self._recover)

    def on_news(self, seat):
        if seat is self.group and seat.machine.left_out:
            self.leave("it was left out")

    def leave(self, why):
        self.net.note(self, "leaves:", why)
        self.world.checks.on_leaving(self, why)
        for seat in list(self.seats):
            seat.close()
        self.group = self.forming = self.doing = None
        self.net.end(self, killed=False)
        self.world.on_exit(self, killed=False)

    # What the driver does.

    def on_action(self, seat, action):
        self.world.on_action(seat, action)
        if isinstance(action, events.Answer):
            self.world.checks.on_answer(seat, action.number, action.answer)
            self._on_answer(seat, action.number, action.answer)
        elif isinstance(action, events.BuildView):
            self.net.after(self.net.delay(), self, seat.python, self._build_view, seat, action)
        elif isinstance(action, events.Form):
            seat.python(self._open, self.world.views[action.view.id])
        elif isinstance(action, events.Discard):
            seat.python(self._discard)
        elif isinstance(action, events.Install):
            seat.python(self._install, seat)
        elif isinstance(action, events.EndAdmission):
            if seat is self.group and self.doing == "admission" and not seat.machine.broken:
                self._next(self._step)
        elif isinstance(action, events.FailRecovery):
            seat.python(self.leave, "too few were left") if action.lost else self._next(self._recover)

    def _build_view(self, seat, build):
        members = [process for rank, process in enumerate(seat.view.processes) if rank not in build.absent]
        newcomers = self.world.waiting(members) if build.invite else []
        if len(members) + len(newcomers) < build.min_size:
            return self.net.after(build.recovering, self, seat.queue, events.ViewBuilt(build.attempt, None))
        old, name = seat.view, f"group {len(self.world.views)}"
        on_probation = [each for each in members if each in old.on_probation and not build.ends_probation]
        on_probation += newcomers * self.world.commits
        view = View(name, members + newcomers, len(members), on_probation, old.epoch + 1, old.charter)
        self.world.views[view.name] = view
        for newcomer in newcomers:
            self.net.send(self, newcomer, newcomer.python, lambda newcomer=newcomer: newcomer._on_invitation(view))
        seat.feed(events.ViewBuilt(build.attempt, ProposedView(view.name, build.absent, None)))

    def _open(self, view):
        require(view.processes.index(self) not in view.seats, self, "forms", view.name, "twice")
        self.forming, self._formed = Seat(self, view), False
        self.net.after(FORMING_TIMEOUT, self, self.forming.python, self._on_formed, self.forming, False)

    def _on_invitation(self, view):
        if self.group is None and self.forming is None:
            self._open(view)
            self.net.after(3 * FORMING_TIMEOUT, self, self.forming.python, lambda: self.group or self._discard())

    def on_forming(self, seat):
        if seat is self.forming:
            if len(seat.greeted) == seat.size:
                self._on_formed(seat, self.world.calm or self.rng.random() > 0.02)
            elif seat.gone.keys() - seat.greeted:
                self._on_formed(seat, False)
            if self.group is None and seat.gone.keys() >= set(range(seat.view.members)):
                self._discard()

    def _on_formed(self, seat, ok):
        if seat is self.forming and not self._formed:
            self._formed = True
            if not ok:
                self._discard()
            if self.group:
                self.group.feed(events.Formed(seat.view.name, ok))

    def _discard(self):
        if self.forming:
            self.forming.view.deserters.add(self)
            self.forming.close()
            self.forming = None

    def _install(self, old):
        new = self.forming
        self.world.checks.on_install(old, new)
        for rank in range(new.view.members, new.size):
            new.post(rank, "on_kept")
        old.close()
        self.enter(new)
        self.on_news(new)

    def on_kept(self, seat):
        if seat is self.forming:
            self.enter(seat)
            self.on_news(seat)
