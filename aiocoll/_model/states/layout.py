"""How a state lies in its message: the length of an outline, the outline in msgpack, and then the buffers, aligned.

The outline has each buffer's size, and a tree of nodes. A node is a plain value or else a list that begins with a
`Kind`. Containers and arrays are numbered as they are completed, so that a `SAME` node can name an earlier one.
"""

import collections
import enum
from typing import Any

MAX_NESTING = 100
LENGTH_BYTES = 8
ALIGNMENT = 64

PLAIN = frozenset([type(None), bool, int, float, str])  # with short bytes, the values that are their own nodes
COLLECTIONS: tuple[Any, ...] = (list, tuple, set, frozenset)
MAPPINGS: tuple[Any, ...] = (dict, collections.OrderedDict, collections.Counter, collections.defaultdict)
DEFAULT_FACTORIES: tuple[Any, ...] = (None, bool, int, float, complex, str, bytes, dict, *COLLECTIONS)


class Kind(enum.IntEnum):
    """The first item of a node. Each comment lists the items that follow it."""

    SAME = 0  # a number
    COLLECTION = 1  # which of COLLECTIONS, nodes
    MAPPING = 2  # which of MAPPINGS, keys, values, and an OrderedDict's attributes or which of DEFAULT_FACTORIES
    DEQUE = 3  # nodes, maxlen
    RANGE = 4  # start, stop, step
    COMPLEX = 5  # real, imaginary
    BYTES = 6  # buffer, whether it is a bytearray
    DTYPE = 7  # dtype, whether it is the scalar type and not the dtype itself
    SCALAR = 8  # dtype, bytes
    ARRAY = 9  # buffer, dtype, shape in memory, the axes that then give its own shape or None
    JAX_ARRAY = 10  # an ARRAY, whether its type is weak
    TENSOR = 11  # as an ARRAY, then whether it requires a gradient, whether it is a Parameter
    TORCH_DTYPE = 12  # name
    TORCH_SIZE = 13  # lengths
    TORCH_DEVICE = 14  # name
    JAX_KEY = 15  # a JAX_ARRAY, the name of its generator
    MEMBER = 16  # its fields
