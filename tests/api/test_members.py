"""Checkpoints may hold a group's members."""

import pickle

import aiocoll


def test_a_pickled_member_names_no_private_module():
    pickled = pickle.dumps(member := aiocoll.Member(1, "a", 2))
    assert b"aiocoll._" not in pickled and pickle.loads(pickled) == member
