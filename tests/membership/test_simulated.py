"""A quick share of what `tests/simulate.py` runs, and proof that the simulator finds bugs."""

import inspect
import sys
import textwrap

import pytest
from membership.simulator.checks import Violation
from membership.simulator.costs import costs
from membership.simulator.entering import STORE_FAULTS, EnteringWorld
from membership.simulator.world import FAULTS, World, explore

from aiocoll._engine import Presence
from aiocoll._engine.events import Broke, Loss, Reported
from aiocoll._membership import events
from aiocoll._membership.agreement import VoteCoordinator, Voter
from aiocoll._membership.machine import Membership
from aiocoll._membership.messages import Commit, FollowerState, Proposal, ProposedView
from aiocoll._membership.quorum import Quorum
from aiocoll._membership.succession import Acceptor, Proposer
from aiocoll._membership.verdicts import Verdicts
from aiocoll._store.registry import Registry


def test_seeded_schedules_violate_nothing():
    seen = explore(range(1500))
    assert seen.keys() >= {f"fault {fault}" for fault in FAULTS} | {f"{size:2} ranks" for size in range(2, 17)}
    assert seen["a healthy majority, which survived"] > 750
    assert seen["a commit made with a quorum"] and seen["a commit refused without a quorum"]


def test_seeded_schedules_with_workers_and_resignations_violate_nothing():
    seen = explore(range(700), workers=True)
    assert seen["fault resign"] > 100 and seen["a healthy majority, which survived"] > 200


def test_however_processes_enter_and_the_store_fares_there_is_one_job():
    seen = explore(range(1200), EnteringWorld)
    assert seen.keys() >= {f"fault {fault}" for fault in (*FAULTS, *STORE_FAULTS)}
    assert seen["the job was founded again"] > 100 and seen["the store broke a tie"] > 50


def test_a_newcomer_whose_seat_outlives_its_connection_founds_no_second_job():
    (world := EnteringWorld(22532)).run()
    assert "store_reset" in world.struck and world.checks.views_founded == 1


def test_a_yes_may_overtake_the_news_that_a_rank_which_never_voted_is_dead():
    World(29101, log := [], ["partial_cut", "kill"], 4).run()
    own = [entry for entry in log if "rank 3 of group 0" in entry]
    answered = next(at for at, entry in enumerate(own) if "Answer(number=1, answer=True)" in entry)
    assert any("Expel(losses={1:" in entry for entry in own[answered:])


def test_a_deaf_rank_that_pauses_between_two_accusations_costs_no_other_rank():
    world = World(679, faults=["deafen", "pause"], size=4)
    assert len(world.run()) == world.size - 1


def test_a_deaf_rank_costs_no_newcomer_its_place():
    assert World(712, faults=["deafen", "kill", "hold_gil"], size=5).run()


def test_a_rank_that_is_late_for_the_next_group_does_not_expel_itself_from_the_last():
    machine, draft = Membership(1, 3, 6), ProposedView("next", [], None)
    for event in events.Received(0, Proposal((0, 1), [], draft)), events.Formed("next", True):
        machine.handle(event)
    assert events.Install() in machine.handle(events.Received(0, Commit("next")))
    assert not machine.handle(Reported(0, set(), {1: Loss(Presence.SILENT)}))


def test_a_leader_commits_only_once_its_quorum_has_parted_with_the_same_ranks():
    """Until then rank 1 could still go on with rank 2, which may have no tally."""
    leader, loss = Membership(0, 3, 6), Loss(Presence.SILENT)
    for event in events.Voted(True, 0), events.Tallied(1, True, False), Broke():
        leader.handle(event)
    leader._verdicts.expel({2: loss})
    for gone in (), (2,):
        actions = leader.handle(events.Received(1, FollowerState(0, called=1, vote=True, commit_quorum=0, gone=gone)))
        assert (events.Answer(1, True) in actions) == bool(gone)


def test_a_seed_fixes_every_event():
    logs = [], []
    for log in logs:
        World(3, log, ["kill", "partition", "newcomer"], 7).run()
    assert logs[0] == logs[1] and len(logs[0]) > 50


@pytest.mark.parametrize(("fault", "lost"), [("reset", 0), ("blip", 0), ("cut", 1), ("one_way_cut", 1), ("deafen", 1)])
def test_one_fault_costs_no_more_ranks_than_it_must(fault, lost):
    for seed in range(40):
        world = World(seed, faults=[fault], size=3 + seed % 6)
        survivors = world.run()
        assert sum(process in survivors for process in world.views["group 0"].processes) == world.size - lost, seed


# Each replaces one passage of the real code.
BUGS = {
    "an accusation is believed at once": (Verdicts._judge, "self._are_most(rank, count)", "True", "healthy rank"),
    "a minority parts with the rest piecemeal": (
        Verdicts._judge,
        "self._are_most(rank, count)",
        "self._are_most(rank, count) or count == self.count - len(suspects)",
        "healthy rank",
    ),
    "a dismissal is always believed": (Verdicts._on_dismissal, "2 * kept >= voters", "True", "healthy rank"),
    "bad links are never judged": (Verdicts.on_tick, "self._calm_ticks += 1", "pass", "no progress"),
    "there is no quorum": (Proposer._recover, "if not has_quorum", "if False", "no progress|two groups"),
    "a silent rank counts as dead": (
        Quorum.holds,
        "(witnessed | verdicts.witnessed) & gone",
        "set(gone)",
        "two groups|quorum",
    ),
    "an earlier draft is forgotten": (Proposer._recover, "self._possibly_committed()", "None", "two groups"),
    "an abandoned draft comes back": (Proposer.lead, "stale.proposed and not stale.inherited", "False", "twice"),
    "a commit is not passed on": (
        Acceptor.on_commit,
        "self._verdicts.living()",
        "self._verdicts.living() * (self._verdicts.rank == self._verdicts.leader)",
        "healthy rank|two groups",
    ),
    "a tallied vote can be withdrawn": (
        Voter.on_tally,
        "cast=True",
        "cast=False",
        "two answers|a wrong answer|lacks a vote",
    ),
    "a no is final before all have it": (VoteCoordinator.lead, "not s.vote)", "True)", "two answers"),
    "a commit needs no tally": (Voter.on_cast_votes, "and not lacks_tally", "", "lacks a vote|commit is lost"),
    "a commit needs no quorum": (VoteCoordinator._decide_for, "if not holds", "if False", "lacks a quorum"),
    "a new leader ignores earlier answers": (
        VoteCoordinator.on_follower_state,
        "state.decided > self._last.number",
        "False",
        "no pro",
    ),
}
ENTERING_BUGS = {
    "min_size lowers the quorum": (Proposer._recover, "[request.quorum for", "[request.min_size for", "two groups"),
    "a new store waits for nobody": (Registry.__init__, "return_time * restarted", "0", "two jobs"),
    "a lost connection is a death": (Registry.disconnect, "self.now + self.return_time", "self.now", "two jobs"),
    "racing processes each found a job": (
        Registry._unranked_founders,
        "job.running or ",
        "",
        "two jobs|two groups go on",
    ),
    "a restarted rank founds a rival": (
        Registry._ranked_founders,
        "if job.running:",
        "if False:",
        "two jobs|two groups go on",
    ),
    "leases never end": (Registry.tick, "lease.expires <= self.now", "False", "no progress"),
    "a job that comes back late goes on": (
        Registry.seat,
        "if rivals and (",
        "if not (rivals := []) and False and (",
        "two groups go on",
    ),
    "both halves are favoured": (
        Registry.rule,
        "all(side & earlier for earlier in run.favoured)",
        "True",
        "two groups",
    ),
    "a new store rules on what it never saw": (
        Registry.rule,
        "not run.seen.issuperset(appeal.missing)",
        "False",
        "two groups",
    ),
    "any minority is favoured": (Registry.rule, "if not appeal.is_tie:", "if False:", "two groups"),
}
# These would otherwise take thousands of schedules.
FOCUS = {
    "a minority parts with the rest piecemeal": {"faults": ["partition", "blip"], "size": 7},
    "a no is final before all have it": {"faults": ["kill", "cancel"], "size": 3},
    "a lost connection is a death": {"faults": ["newcomer", "store_reset"], "size": 2},
    "a new store rules on what it never saw": {"faults": ["halves"], "size": 2},
    "any minority is favoured": {"faults": ["halves"], "size": 3},
}


@pytest.mark.parametrize("bug", [*BUGS, *ENTERING_BUGS])
def test_a_planted_bug_is_caught_with_its_seed_and_events(bug, monkeypatch):
    function, right, wrong, complaint = (BUGS | ENTERING_BUGS)[bug]
    source, module, planted = textwrap.dedent(inspect.getsource(function)), sys.modules[function.__module__], {}
    assert source.count(right) == 1
    exec(source.replace(right, wrong), vars(module), planted)
    monkeypatch.setattr(getattr(module, function.__qualname__.split(".")[0]), *planted.popitem())
    with pytest.raises(Violation, match=rf"(?s)(takes|founds) .*\nseed \d+: Violation\(.[^\n]*({complaint})"):
        explore(range(3000), World if bug in BUGS else EnteringWorld, **FOCUS.get(bug, {}))


def test_rounds_grow_with_the_logarithm_of_the_ranks_or_not_at_all():
    small, large = costs(16), costs(256)
    assert [cost.rounds for cost in small.values()] == [8, 4, 9, 4, 6]
    assert [cost.rounds for cost in large.values()] == [16, 8, 13, 4, 6]
