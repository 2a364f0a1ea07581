"""What the two ends of a pool's message tell each other.

    sender                                  receiver
    OFFER, with a small state   ──>
                                <──         FETCH, for a large one, which then travels on its own
                                <──         CLAIM, once all of it is there and a receive waits
    COMMIT, and the send ends   ──>         the receive ends

The sender alone decides: it may WITHDRAW until it commits, and so never waits for a frozen receiver to know what became
of its message. The commit is all that must not be lost. So the sender remembers it until a later claim counts it, and
begins each new connection with RESUME, which repeats those that are uncounted. All else is then offered afresh.
A sender that closes repeats them too, in a farewell.
"""

from typing import Any, Final, TypeAlias

# A note is a tuple of one of these, and of what its comment lists.
RESUME: Final = 0  # as in `Commits`
OFFER: Final = 1  # number, tag, size, and the packed state or None
WITHDRAW: Final = 2  # number, and whether the state has been sent
COMMIT: Final = 3  # number
FETCH: Final = 4  # number, and the channel on which the state is to travel
CLAIM: Final = 5  # number, and how many commits the receiver has had
UNCLAIM: Final = 6  # number

Tag: TypeAlias = int | str  # those below 0 are the pool's own
Note: TypeAlias = tuple[Any, ...]
Commits: TypeAlias = tuple[int, list[int]]  # how many there have been, and the numbers of the uncounted
