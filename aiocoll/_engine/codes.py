"""The engine's enumerations, in the order of its headers. Those on the path of every call are plain integers."""

import enum

# Call.kind
COLLECTIVE, SEND, RECEIVE = range(3)

# Flags of Group.start. The engine ignores the last, which says that the result is a function of the blobs received.
IN_PLACE, SNAPSHOT, ONLY_IF_PLAIN, COMPUTED = 1, 2, 4, 8

# What Group.start returns, other than an id. Late means that the loop is due a turn.
FINISHED, FINISHED_LATE, NOT_PLAIN = 0, -1, -2

# Event.kind
DONE, FAILED, WITHDRAWN, EXPIRED, CLOSED, READY, BROKEN, NOTE, GONE = range(9)


class Presence(enum.IntEnum):
    PRESENT = 0
    UNANSWERED = 1
    LEFT = 2
    DEAD = 3
    SILENT = 4
    EXCLUDED = 5


class Cause(enum.IntEnum):
    TIMEOUT = 0
    CANCEL = 1
    MISMATCH = 2
    LOST = 3
    ABORT = 4
