"""Checkpoints may hold a group's members."""

import pickle
import subprocess
import sys

import aiocoll

OLDER = (
    b"ccopy_reg\n_reconstructor\np0\n(caiocoll._control.diagnosis\nMember\np1\nc__builtin__\ntuple\np2\n"
    b"(I1\nVa\np3\nI2\ntp4\ntp5\nRp6\n."
)


def test_a_pickled_member_names_no_private_module():
    pickled = pickle.dumps(member := aiocoll.Member(1, "a", 2))
    assert b"aiocoll._" not in pickled and pickle.loads(pickled) == member


def test_an_older_pickle_loads_even_before_aiocoll_is_imported():
    program = f"import pickle; print(pickle.loads({OLDER!r}))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "Member(id=1, host='a', pid=2)\n"
