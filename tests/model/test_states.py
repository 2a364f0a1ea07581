"""What the state calls carry, and what they refuse. A rank that sends to itself shows all of that."""

import collections
import enum
import random
import re
import sys

import ml_dtypes
import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st
from processes import resident_bytes

from aiocoll import OpTimeoutError
from aiocoll._model.states import Packed, pack, unpack
from aiocoll._model.states.layout import Kind
from aiocoll.testing import ranks


class Blob:
    """As the engine's, for tests that need no group."""

    def __init__(self, packed):
        pieces = (piece if type(piece) is bytes else piece.tobytes() for piece in packed.pieces)
        self.data = np.frombuffer(bytearray().join(pieces), np.uint8)

    def take(self, offset, size):
        return self.data[offset : offset + size]


@pytest.fixture
async def carry():
    async def carry(state):
        await group.send_state(state, 0)
        return await group.recv_state(0)

    async with ranks(1) as (group,):
        yield carry


def assert_same(got, sent):
    assert type(got) is type(sent)
    if isinstance(sent, dict):
        assert_same(list(got.items()), list(sent.items()))
    elif isinstance(sent, list | tuple | collections.deque):
        for pair in zip(got, sent, strict=True):
            assert_same(*pair)
    elif isinstance(sent, np.ndarray | np.generic):
        assert (got.dtype, got.shape, got.tobytes()) == (sent.dtype, sent.shape, sent.tobytes())
    elif hasattr(sent, "requires_grad"):
        sys.modules["torch"].testing.assert_close(got, sent, rtol=0, atol=0)
        assert got.requires_grad == sent.requires_grad
    elif isinstance(sent, set | frozenset):
        assert sorted(map(repr, got)) == sorted(map(repr, sent))
    else:
        assert repr(got) == repr(sent)


PLAIN = st.none() | st.booleans() | st.integers(-(2**200), 2**200) | st.floats() | st.text() | st.binary()
KEYS = st.recursive(PLAIN | st.complex_numbers(), lambda keys: st.tuples(keys, keys), max_leaves=3)
ARRAYS = numpy_st.arrays(numpy_st.scalar_dtypes(), numpy_st.array_shapes(min_dims=0, min_side=0, max_side=3))
STATES = st.recursive(
    KEYS | ARRAYS | ARRAYS.map(np.transpose) | st.sets(KEYS, max_size=3),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@given(STATES)
@settings(max_examples=150, derandomize=True, deadline=None)
def test_any_state_comes_back_as_it_was(state):
    assert_same(unpack(Blob(pack(state))), state)


async def test_each_value_comes_back_as_its_own_type(carry):
    table = np.array([(1, 2.0)], [("a", ">i2"), ("b", "<f4")])
    state = [
        *(2**63, 2**64, -(2**63) - 1, -(10**100), -0.0, 1j, "\ud800", b"x" * 5000, bytearray(b"y"), bytearray()),
        *(frozenset([(1, 2)]), range(1, 2**70, 3), collections.deque([1], 5), collections.Counter([3, 3, 1])),
        *(collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1]), {np.int8(1): {None: ()}}),
        *(np.float64(1.5), np.bool_(True), np.str_("é"), np.datetime64("2020-01"), table[0], ml_dtypes.bfloat16(2)),
        *(np.dtype(">f2"), table.dtype, np.float32, table, np.ones(3, ml_dtypes.bfloat16), np.arange(9, dtype=">i4")),
        *(np.arange(24.0).reshape(2, 3, 4)[:, ::-1, ::2], np.broadcast_to(np.arange(3), (2, 3)), np.empty((0, 2))),
    ]
    assert_same(got := await carry(state), state)
    assert got[12].maxlen == 5 and got[15].default_factory is list
    assert all(each.flags.writeable and each.flags.aligned for each in got if type(each) is np.ndarray)


async def test_random_generators_go_on_where_they_were(carry):
    ours = np.random.default_rng(1), random.Random(2), np.random.RandomState(3)
    theirs = np.random.default_rng(), random.Random(), np.random.RandomState()
    got = await carry([ours[0].bit_generator.state, ours[1].getstate(), ours[2].get_state()])
    theirs[0].bit_generator.state = got[0]
    theirs[1].setstate(got[1])
    theirs[2].set_state(got[2])
    assert [each.random() for each in theirs] == [each.random() for each in ours]


async def test_tied_arrays_stay_tied_and_travel_once(carry):
    x, shared = np.arange(6.0).reshape(2, 3), [1]
    state = [x, x.view(), x.T, x.copy(), shared, shared]
    assert_same(got := await carry(state), state)
    assert got[0] is got[1] and np.shares_memory(got[0], got[2]) and not np.shares_memory(got[0], got[3])
    assert got[4] is got[5] and sum(type(piece) is np.ndarray for piece in pack(state).pieces) == 2


async def test_a_container_that_is_shared_many_times_over_costs_no_more_for_that(carry):
    state = []
    for _ in range(80):
        state = [state, state]
    got = await carry(state)
    assert got[0] is got[1]


async def test_fields_that_a_view_leaves_out_are_not_sent(carry):
    table = np.array([(1, 77, 3)], [("x", "u1"), ("secret", "u1"), ("z", "u1")])
    assert (await carry(table[["x", "z"]])).view("u1").tolist() == [1, 0, 3]


async def test_torchs_states_come_back_whole(carry):
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Embedding(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    model(torch.arange(4)).square().sum().backward()
    optimizer.step()
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    state = [model.state_dict(), optimizer.state_dict(), scheduler.state_dict(), torch.get_rng_state(), image]
    state += [model[2].bias, torch.ones(2, dtype=torch.bfloat16, requires_grad=True), torch.tensor([1j]).conj()]
    state += [torch.empty(0, 3), torch.tensor(True), torch.bfloat16, torch.Size([2, 3]), torch.device("cuda:1")]
    assert_same(got := await carry(state), state)
    assert got[0]["0.weight"] is got[0]["2.weight"] and got[0]._metadata == state[0]._metadata
    assert got[4].stride() == image.stride() and got[6].is_leaf
    torch.set_rng_state(got[3])


async def test_jaxs_arrays_and_keys_come_back_as_they_were(carry):
    jax = pytest.importorskip("jax")
    state = [jax.numpy.arange(3.0, dtype="bfloat16"), jax.numpy.full(2, 1.5), jax.numpy.asarray(7), jax.random.key(1)]
    for got, sent in zip(await carry(state), state, strict=True):
        assert type(got) is type(sent) and jax.typeof(got) == jax.typeof(sent) and (got == sent).all()
    with jax.enable_x64():
        wide = pack(jax.numpy.array([2**40]))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        await carry(wide)


def test_a_bytearray_is_read_at_the_call():
    packed = pack(data := bytearray(b"a" * 5000))
    data[:] = b"b"
    assert unpack(Blob(packed)) == b"a" * 5000


def holding_itself():
    state = {}
    state["self"] = [state]
    return state


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"a": [0, {"f": len}]}, "state['a'][1]['f']: cannot send a value of type builtin_function"),
        (object(), "state: cannot send a value of type object"),
        ({"a": {range: 1}}, "state['a'], key <class 'range'>: cannot send"),
        ([np.array([None])], "state[0]: cannot send an array of dtype object"),
        ([np.ma.array([1])], "state[0]: cannot send a value of type MaskedArray. It could not come back"),
        ((enum.IntEnum("Mode", "A").A,), "state[0]: cannot send a value of type Mode"),
        ([collections.namedtuple("Pair", "a")(1)], "convert it to a plain tuple"),
        ([collections.defaultdict(lambda: 0)], "state[0]: cannot send a defaultdict"),
        (holding_itself(), "state['self'][0]: cannot send a dict that contains itself"),
    ],
)
async def test_a_value_that_cannot_be_carried_is_named_by_its_path_and_harms_nothing(state, message, carry):
    with pytest.raises(TypeError, match=re.escape(message)):
        await carry(state)
    assert await carry(1) == 1


def test_tensors_that_cannot_be_carried_are_named_too():
    torch = pytest.importorskip("torch")
    for bad in torch.eye(2).to_sparse(), torch.empty(2, device="meta"), torch.nn.Linear(1, 1):
        with pytest.raises(TypeError, match=r"state\['x'\]: "):
            pack({"x": bad})


async def test_nesting_has_a_limit(carry):
    state = 0
    for _ in range(100):
        state = {0: state}
    assert await carry(state) == state
    with pytest.raises(ValueError, match="nested more than 100 deep"):
        pack([state])


@pytest.mark.parametrize(
    "outline",
    [
        [[2**40], None],
        [[-64], None],
        [[8], [Kind.ARRAY, 0, "|O8", [1], None]],
        [[8], [Kind.ARRAY, 0, "<f8", [2**40], None]],
        [[8], [Kind.TENSOR, 0, "load", [1], None, False, False]],
        [[8], [Kind.TENSOR, 0, "float32", [2**40], None, False, False]],
        [[], [Kind.SAME, 0]],
        [[], [99]],
    ],
)
async def test_a_malformed_state_fails_its_receive_alone(outline, carry):
    data = msgspec.msgpack.encode(outline)
    with pytest.raises(ValueError, match=r"the state (received is malformed|needs torch)"):
        await carry(Packed([len(data).to_bytes(8), data, bytes(-(8 + len(data)) % 64 + 8)]))
    assert await carry(1) == 1


@pytest.mark.parametrize(("call", "rank"), [("send_state", 1), ("broadcast_state", 0)])
async def test_a_state_that_times_out_says_how_many_elements_it_has(call, rank):
    state = {"a": (tied := np.ones(999_999)), "b": [tied, np.ones(1)], "c": "text"}
    async with ranks(2) as (group, _):
        with pytest.raises(OpTimeoutError, match="numel_in=1000000,") as caught:
            await getattr(group, call)(state, rank, timeout=0.05)
        assert caught.value.numel_in == 1_000_000


async def test_keeping_one_array_does_not_keep_the_rest_in_memory(carry):
    got = await carry([np.ones(3), np.ones(100 << 20, "u1"), np.full(3, 2.0)])
    before = resident_bytes()
    del got[1]
    assert before - resident_bytes() > 90 << 20 and [each.tolist() for each in got] == [[1] * 3, [2] * 3]
