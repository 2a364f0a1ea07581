"""What must always hold. Each check runs as the event that could violate it happens."""

from aiocoll._engine import Presence
from aiocoll._membership.electorate import Probation, Share


class Violation(Exception):
    pass


def require(condition, *words):
    if not condition:
        raise Violation(" ".join(map(str, words)))


def _seen_to_end(view, rank):
    """A death or a goodbye is no verdict, so an answer that leaves its rank out can overtake the news."""
    losses = (seat.gone.get(rank) for seat in view.seats.values())
    return any(loss and loss.presence in (Presence.DEAD, Presence.LEFT) for loss in losses)


def _has_majority(seat):
    verdicts = seat.machine._verdicts
    return verdicts.electorate.share(verdicts.gone.keys(), set(), Probation.ENDING) is Share.MAJORITY


def _may_go_on(view, side):
    """By what has really happened, which is no stricter than what any rank knows."""
    for voters in view.electorates():
        if len(voters & side) > sum(process.alive for process in voters - side - view.deserters):
            return True
    return bool(view.favoured & side)


class Checks:
    def __init__(self, commits):
        self.commits, self.seen, self.views_founded = commits, set(), 0
        self.blamed = set()  # the processes that a fault entitles the others to expel
        self._given_up = set()  # the members of jobs that a store has taken for gone
        self.doomed = False  # some group has had no majority of healthy ranks, and so may end

    def healthy(self, view):
        """None unless they are a majority: the others could rightly take a minority for the faulty side."""
        excused = self.blamed | view.deserters.intersection(view.processes[view.members :])  # a newcomer may time out
        healthy = [process for process in view.processes if process not in excused]
        self.doomed |= any(2 * len(voters.intersection(healthy)) <= len(voters) for voters in view.electorates())
        return [] if self.doomed else healthy

    def on_install(self, old, new):
        view = old.view
        view.successor = view.successor or new.view
        require(
            view.successor is new.view, "two groups:", view.successor.name, "and", new.view.name, "replace", view.name
        )
        stayed = set(view.processes).intersection(new.view.processes)
        require(_may_go_on(view, stayed), "two groups could arise:", new.view.name, "lacks a quorum")
        if 2 * len(stayed) <= len(view.processes) and not view.favoured:
            self.seen.add("half of the ranks or fewer went on, by a quorum")
        for number, answers in view.answers.items():
            # An inherited draft may list ranks that are gone, and never enter it.
            ranks = [rank for rank in old.machine._verdicts.living() if view.processes[rank] in new.view.processes]
            kept = {answers[rank] for rank in ranks if rank in answers}
            require(len(kept) < 2, "two answers to agreement", number, "of", view.name, "go on in", new.view.name)
            lost = self.commits and kept == {False} and any(answers.values())
            require(not lost, "a commit is lost:", new.view.name, "goes on without agreement", number, "of", view.name)

    def on_answer(self, seat, number, answer):
        gone, votes, answers = seat.machine.gone, seat.view.votes[number], seat.view.answers[number]
        for rank, other in answers.items():  # only a rank that had parted with this one may have another answer
            apart = seat.rank in seat.view.seats[rank].machine.gone
            apart |= self.commits and not _has_majority(seat.view.seats[rank] if answer else seat)  # which refuses all
            require(other == answer or apart, "two answers to agreement", number, "at", seat, "and rank", rank)
        if self.commits:
            self._on_commit(seat, number, answer)
        elif answer:
            against = [rank for rank in range(seat.size) if rank not in gone and not votes.get(rank)]
            against = [rank for rank in against if not _seen_to_end(seat.view, rank)]
            require(not against, "a wrong answer:", seat, "got yes to agreement", number, "without ranks", against)
        else:
            retired = any(each.machine.retired for each in seat.view.seats.values())
            require(retired or not all(votes.values()), "a wrong answer:", seat, "got no to agreement", number)
        answers[seat.rank] = answer

    def _on_commit(self, seat, number, answer):
        view, votes = seat.view, seat.view.votes[number]
        unanimous = len(votes) == seat.size and all(votes.values())
        # A rank that has done its share, and is left out while it takes its yes back, has still voted for it.
        done = view.withdrawn[number].intersection(seat.machine.gone)
        against = [rank for rank in range(seat.size) if not votes.get(rank) and rank not in done]
        require(not (answer and against), "a commit lacks a vote:", seat, "got yes to", number, "without", against)
        require(answer or not unanimous or seat.broken, "a wrong answer:", seat, "got no to agreement", number)
        # The engine's own yes needs every rank, and a later one only repeats the first.
        if seat.broken and number not in seat.finished and not any(view.answers[number].values()):
            quorum = _may_go_on(view, {view.processes[rank] for rank in seat.machine._verdicts.living()})
            require(quorum or not answer, "a commit lacks a quorum:", seat, "got yes to agreement", number)
            if unanimous and seat.machine.gone:
                self.seen.add(f"a commit {'made' if answer else 'refused'} with{'out' * (not quorum)} a quorum")

    def on_grant(self, seat, appeal):
        seat.view.favoured.update(seat.view.processes[rank] for rank in appeal.side)
        self.seen.add("the store broke a tie" if appeal.is_tie else "the store knew the missing ranks dead")

    def on_founding(self, others):
        """A job may be given up only if none of its members has kept its lease."""
        members = [each for each in others if each.alive and each.group and not each.group.view.successor]
        members += [each for each in others if each.alive and not each.group and each.forming]
        kept = [each for each in members if each not in self._given_up and not each.is_overdue()]
        require(not kept, "two jobs: one is founded beside that of", *kept)
        self._given_up.update(members)
        self.blamed.update(members)
        self.seen.update(["the job was founded again"] * bool(self.views_founded))
        self.views_founded += 1

    def on_superseded(self, process):
        self.blamed.add(process)
        self.seen.add("a job that was out of touch for its whole lease was superseded")
        require(self.views_founded > 1, "a healthy rank is expelled:", process, "is superseded by no job")

    def on_expel(self, seat, losses):
        for rank, loss in losses.items():
            # A link has really failed, and the leader has been cut off before it could hear of the mending.
            process, is_leader = seat.view.processes[rank], seat.machine._verdicts.leader == seat.rank
            is_third = loss.presence is Presence.UNLINKED and seat.rank not in (rank, loss.other_end)
            if is_leader and is_third and seat.net.is_cut(seat.process, process):
                self.blamed.update([process] * (seat.view.processes[loss.other_end] in self.blamed))
        healthy = self.healthy(seat.view)
        for rank, loss in losses.items():
            process = seat.view.processes[rank]
            require(loss.presence is not Presence.DEAD or not process.alive, seat, "calls", process, "dead")
            innocent = seat is seat.process.group and seat.process in healthy and process in healthy
            require(not innocent, "a healthy rank is expelled:", process, "by", seat)

    def on_leaving(self, process, why):
        require(process not in self.healthy(process.group.view), "a healthy rank is expelled:", process, why)
