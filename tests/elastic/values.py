"""Kinds of values that users put in a state."""

import collections

Pair = collections.namedtuple("Pair", "count array")


class Box:
    def __init__(self, contents):
        self.contents, self.loads = contents, 0

    def state_dict(self):
        return {"contents": self.contents}

    def load_state_dict(self, state):
        self.contents, self.loads = state["contents"], self.loads + 1
