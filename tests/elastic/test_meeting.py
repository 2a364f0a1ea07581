"""The rules by which ranks choose a state and their next move."""

import pytest

import aiocoll
from aiocoll._elastic.meeting import NO_STATE, Intent, Move, Report, Version, loaders, next_move, plan_transfer


def at(step, digest=0, generation=0, intent=Intent.STEP, **facts):
    return Report(intent, Version(generation, step), digest, **facts)


def proposing(step, digest, generation=0, **facts):
    return at(step, digest, generation, sure=False, proposed=True, **facts)


NEWCOMER = at(0, generation=NO_STATE, intent=Intent.ENTER, sure=False)


@pytest.mark.parametrize(
    ("reports", "source", "takers", "suspects"),
    [
        ([proposing(0, 1), proposing(0, 2), proposing(0, 1)], 0, [1], []),
        ([proposing(0, 2), at(0, 1), NEWCOMER], 1, [0, 2], []),  # rank 0 died having reached only one
        ([at(7, 1), at(8, 2)], 1, [0], []),  # a vote timed out on one
        ([at(8, 1), proposing(3, 2, 1), proposing(5, 3, 1), proposing(5, 4, 1)], 2, [0, 1, 3], []),
        ([at(4, 1), at(4, 2), at(4, 2)], 1, [], [0]),
        ([at(4, 1, sure=False), at(4, 1, sure=False), at(4, 2)], 2, [0, 1], []),
        ([at(4, 1, replaying=True), at(4, 1, replaying=True), at(4, 2)], 2, [0, 1], []),
        ([at(4, 1, intent=Intent.SAVE), at(4, 2)], 1, [], []),
        ([at(4, 1), at(4, 1, gradients=5), at(4, 1, gradients=5, replaying=True)], 0, [2], []),
        ([at(4, d, intent=Intent.EXIT, unchecked=False, untouched=d == 2) for d in (1, 2)], 1, [], []),
    ],
)
def test_whose_state_counts(reports, source, takers, suspects):
    plan = plan_transfer(reports)
    assert (plan.source, plan.takers, plan.suspects) == (source, takers, suspects)


@pytest.mark.parametrize(
    "reports", [[NEWCOMER] * 2, [at(3, sure=False, replaying=True)], [proposing(0, 1, promised=Version(0, 900))]]
)
def test_ranks_without_the_state_do_not_start_afresh_in_silence(reports):
    with pytest.raises(aiocoll.Error, match="state is lost"):
        plan_transfer(reports)


def test_only_the_latest_checkpoint_is_read_and_only_by_a_job_that_has_no_state():
    assert loaders([finding(*each) for each in ((5,), (5, 9), (), (9,))], [range(4)]) == ((9, 0), [1, 3])
    assert not loaders([finding(5, promised=Version(0, 9))], [[0]])[1]
    assert not loaders([at(0), NEWCOMER._replace(stored=((9, 0),))], [[0, 1]])[1]
    assert not loaders([proposing(0, 1)], [[0]])[1]


def finding(*steps, **facts):
    return proposing(0, 1, stored=tuple((step, 0) for step in steps), **facts)


def test_a_sharded_job_resumes_from_the_latest_save_that_every_shard_has():
    reports, columns = [finding(*each, confirmed=5) for each in ((5, 9), (5,), (5,), (5, 7))], [[0, 2], [1, 3]]
    assert loaders(reports, columns) == ((5, 0), [0, 1, 2, 3])
    assert loaders([*reports[:3], reports[3]._replace(stored=((9, 1),))], columns) == ((5, 0), [0, 1, 2])
    with pytest.raises(aiocoll.CheckpointError, match="step 9 was saved, but some of its shards"):
        loaders([reports[0]._replace(confirmed=9), *reports[1:]], columns)


def test_a_replica_leaves_as_a_whole():
    assert next_move([at(4), at(4), at(4), LEAVING], [[0, 2], [1, 3]]) == (Move.LEAVE, [1, 3])


FINISHING, LEAVING = at(4, intent=Intent.FINISH, stop=4), at(4, intent=Intent.LEAVE)


@pytest.mark.parametrize(
    ("reports", "move", "ranks"),
    [
        ([LEAVING, NEWCOMER], Move.RETURN, [1]),
        ([FINISHING, at(4, replaying=True, stop=8)], Move.FINISH, [0]),
        ([at(4, stop=8), FINISHING._replace(replaying=True)], Move.RETURN, [1]),
        ([at(4, stop=5), FINISHING], Move.STEP, [0]),
        ([at(4), FINISHING], Move.RETURN, [1]),
        ([at(4), LEAVING, at(4, intent=Intent.EXIT)], Move.LEAVE, [1, 2]),
        ([LEAVING] * 2, Move.DISBAND, [0, 1]),
        ([LEAVING._replace(newcomers_wait=True), LEAVING], Move.ADMIT, []),
    ],
)
def test_what_happens_next(reports, move, ranks):
    assert next_move(reports) == (move, ranks)
