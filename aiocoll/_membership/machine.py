"""One rank's membership of one group: events go in, and actions come out."""

import collections
from collections.abc import Mapping

from .._engine import Presence
from .._engine.events import Broke, ContactChanged, Departed, Loss, Reported
from . import events, messages
from .agreement import VoteCoordinator, Voter
from .electorate import Electorate
from .events import Action, Event, Send
from .followers import Followers
from .messages import FollowerState, Message, RecoverRequest
from .quorum import Quorum
from .succession import Acceptor, Proposer
from .verdicts import Verdicts

_OF_AGREEMENT = events.Voted, events.Tallied


class Membership:
    """The one owner of who is gone and of whether the group is broken.

    Messages between two ranks must arrive in order, each once, or else stop for good.
    """

    def __init__(
        self, rank: int, size: int, quiet_ticks: float, electorate: Electorate | None = None, has_arbiter: bool = False
    ) -> None:
        """A peer that stops is found quiet within `quiet_ticks`. The arbiter is a store that takes an `Appeal`."""
        self._rank = rank
        self._actions: list[Action] = []
        self._own_mail: collections.deque[Message] = collections.deque()
        self._verdicts = Verdicts(rank, size, quiet_ticks, electorate or Electorate(size), self._act)
        self._voter, self._acceptor = Voter(self._act), Acceptor(self._verdicts, self._act)
        self._followers = Followers(self._verdicts)
        self._quorum = Quorum(self._verdicts, self._followers, has_arbiter, self._act)
        self._coordinator = VoteCoordinator(self._verdicts, self._followers, self._quorum, self._act)
        self._proposer = Proposer(self._verdicts, self._followers, self._quorum, self._act)
        self._broken = False
        self._admissions: list[int] = []  # the calls of `admit` that wait for newcomers to get in
        self._declined = 0  # the last at which none did
        self._told = FollowerState(0)
        self._roll: dict[int, FollowerState] | None = None  # once some rank wants to know who is late

    @property
    def broken(self) -> bool:
        return self._broken

    @property
    def gone(self) -> Mapping[int, Loss]:
        """The ranks that are gone, with this one itself if it was left out."""
        return self._verdicts.gone

    @property
    def left_out(self) -> bool:
        """Whether the others go on without this rank, which then hears no more of them."""
        return self._verdicts.left_out

    @property
    def agreements(self) -> int:
        """How many times this rank has called `agree`."""
        return self._voter.called

    @property
    def retired(self) -> bool:
        """Whether this rank has ever called `recover`, and so votes no."""
        return self._acceptor.request_count > 0

    @property
    def recovering(self) -> bool:
        """Whether a call of `recover` waits for its outcome."""
        return self._acceptor.request is not None

    @property
    def next_view_id(self) -> str | None:
        """The id of the view that this rank forms or has accepted."""
        return self._acceptor.view_id

    def has_cast(self, agreement: int) -> bool:
        """Whether others may have acted on this rank's vote, which can then not be withdrawn."""
        return self._voter.is_cast(agreement)

    def handle(self, event: Event) -> list[Action]:
        """Take an event, and return what is to be done, in order."""
        if not self._verdicts.left_out or isinstance(event, Broke | events.Admitting):
            self._advance(event)
        if self._admissions and not self._acceptor.replaced:
            self._end_admissions()
        actions, self._actions = self._actions, []
        return actions

    def absentees(self, agreement: int | None) -> list[int]:
        """List who has not called this agreement, or for None `recover`. It is known a round trip after `RollCall`."""

        def came(state: FollowerState) -> bool:
            if agreement is None:  # one that is still in an agreement waits for some other rank
                return state.request is not None or (state.retired and state.called > state.decided)
            return state.retired or state.called >= agreement

        # A vote is cast only once all have come, though one may have frozen before it could answer the roll call.
        if (roll := self._roll) is None or (agreement is not None and self._voter.is_cast(agreement)):
            return []
        return [
            rank
            for rank in self._verdicts.living()
            if rank != self._rank and not came(roll.get(rank, FollowerState(0)))
        ]

    def _advance(self, event: Event) -> None:
        verdicts = self._verdicts
        leader = verdicts.leader
        self._take(event)
        if verdicts.left_out:
            self._acceptor.discard()
        elif verdicts.leader != leader:
            self._acceptor.on_new_leader()
        # A whole group's agreements are the engine's business, and cost no message here.
        if self._broken or not isinstance(event, _OF_AGREEMENT):
            self._settle()

    def _end_admissions(self) -> None:
        """End those at which no newcomer can get in any more. Only rank 0 admits, and only to a whole group."""
        hopeless = self._broken or self.gone.get(0) == Loss(Presence.LEFT)
        for number in [number for number in self._admissions if hopeless or number <= self._declined]:
            self._admissions.remove(number)
            self._act(events.EndAdmission(number))

    def _take(self, event: Event) -> None:
        match event:
            case events.Voted(ok, quorum):
                self._voter.call(ok, quorum)
            case events.Tallied(number, answer, final):
                self._voter.on_tally(number, answer, final)
                if answer:
                    self._verdicts.electorate.on_yes(final)
            case events.Received(peer, message) if peer not in self._verdicts.gone:
                self._receive(peer, message)
            case ContactChanged() | Reported() | events.Tick() if self._acceptor.replaced:
                pass  # the next group judges for itself. Here the ranks that have moved on would count for nothing.
            case ContactChanged(peer, contact) if peer not in self._verdicts.gone:
                self._verdicts.on_contact(peer, contact)
            case Reported(peer, unheard, gone) if peer not in self._verdicts.gone:
                self._verdicts.on_report(peer, unheard, gone)
            case Departed(peer, presence) if peer not in self._verdicts.gone:
                self._verdicts.on_departure(peer, presence)
            case events.Tick():
                self._verdicts.on_tick()
            case Broke():
                self._broken = True
            case events.Withdrew(number):
                self._voter.withdraw(number)
            case events.Admitting(number):
                self._admissions.append(number)
                self._act(Send([0], messages.Admit(number)))
            case events.Recovering(min_size, invite, quorum):
                self._acceptor.recover(min_size, invite, quorum)
            case events.Ruled(appeal, granted):
                self._quorum.on_ruling(appeal, granted)
            case events.RollCall() if self._roll is None:
                self._roll = {}
            case events.RecoverTimedOut(newcomers) if self._acceptor.request:
                self._go_without_absentees(self._acceptor.request, newcomers)
            case events.ViewBuilt(attempt, view):
                self._proposer.on_view_built(attempt, view)
            case events.Formed(view_id, ok, reason):
                self._acceptor.on_formed(view_id, ok, reason)

    def _go_without_absentees(self, own: RecoverRequest, newcomers: int) -> None:
        """Leave out the ranks that are late, but only if the rest can then recover, since that cannot be undone."""
        late, verdicts = self.absentees(None), self._verdicts
        others = (state.request for rank, state in (self._roll or {}).items() if rank not in verdicts.gone)
        requests = [own, *filter(None, others)]
        enough = verdicts.count - len(late) + newcomers >= max(request.min_size for request in requests)
        if enough and self._quorum.is_likely({*verdicts.gone, *late}, [request.quorum for request in requests]):
            verdicts.exclude(late)

    def _receive(self, peer: int, message: Message) -> None:
        match message:
            case messages.Decline(number):
                self._declined = max(self._declined, number)
            case _ if self._acceptor.replaced:
                pass
            case FollowerState():
                self._on_follower_state(peer, message)
            case messages.CastVotes(number, against):
                self._voter.on_cast_votes(number, against)
            case messages.Decision(number, answer):
                self._voter.on_decision(number, answer)
            case messages.Admit(number):
                self._proposer.admit(number)
            case messages.Proposal():
                self._acceptor.on_proposal(message)
            case messages.Abandon(ballot):
                self._acceptor.on_abandon(ballot)
            case messages.Commit():
                self._acceptor.on_commit(message)
            case messages.Refusal():
                self._acceptor.on_refusal(message)
            case messages.Shortfall():
                self._act(message)

    def _on_follower_state(self, peer: int, state: FollowerState) -> None:
        if state.roll_call:
            self._roll = self._roll or {}
            self._roll[peer] = state
        if state.leader == self._rank:
            self._followers.states[peer] = state
            if self._verdicts.leader == self._rank:
                self._brief(peer, state)

    def _brief(self, peer: int, state: FollowerState) -> None:
        self._coordinator.on_follower_state(peer, state)
        self._proposer.on_follower_state(state)

    def _settle(self) -> None:
        """Keep the leader informed and, as the leader, take every step that is due."""
        while not (self._verdicts.left_out or self._acceptor.replaced):
            if self._own_mail:
                self._receive(self._rank, self._own_mail.popleft())
            elif (state := self._own_state()) != self._told:
                if state.leader == self._rank != self._told.leader:  # others may have followed it before it knew
                    for peer, earlier in self._followers.living().items():
                        self._brief(peer, earlier)
                self._told = state
                self._act(Send(self._verdicts.living() if state.roll_call else [state.leader], state))
            elif self._verdicts.leader == self._rank:
                self._coordinator.lead()
                self._proposer.lead(self._broken)
                if not self._own_mail:
                    return
            else:
                return

    def _own_state(self) -> FollowerState:
        voter, acceptor, verdicts = self._voter, self._acceptor, self._verdicts
        if not self._broken:
            return FollowerState(0, accepted=acceptor.accepted, failure=acceptor.failure)  # only rank 0 admits
        needs_quorum = voter.commit_quorum is not None or acceptor.request is not None
        return FollowerState(
            verdicts.leader,
            voter.called,
            voter.decided,
            voter.answer,
            voter.vote,
            self.retired,
            acceptor.request if voter.called == voter.decided else None,  # the next group would end them unanswered
            acceptor.accepted,
            acceptor.failure,
            self._roll is not None,
            voter.commit_quorum,
            tuple(verdicts.gone) if needs_quorum else (),
            tuple(sorted(verdicts.witnessed)) if needs_quorum else (),
            verdicts.electorate.probation,
        )

    def _act(self, action: Action) -> None:
        if isinstance(action, Send):
            if self._rank in action.ranks:
                self._own_mail.append(action.message)
            action = Send([rank for rank in action.ranks if rank != self._rank], action.message)
            if not action.ranks:
                return
        self._actions.append(action)
