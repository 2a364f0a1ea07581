import collections
import enum
import random
import subprocess
import sys
import tracemalloc

import ml_dtypes
import msgspec
import numpy as np
import pytest

from aiocoll._model.states import objects
from aiocoll._model.states import pack_object as encode
from aiocoll._model.states import unpack_object as decode
from aiocoll._model.states.layout import MAX_NESTING, Kind
from aiocoll._model.states.objects import MAX_OBJECT_BYTES


def round_trip(value):
    return decode(encode(value))


def nested(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


def framed(outline, elements=b""):
    return len(outline).to_bytes(8) + outline + bytes(-(8 + len(outline)) % 64) + elements


def message(node, elements=b""):
    return framed(msgspec.msgpack.encode([[len(elements)], node]), elements)


def array_message(dtype, shape):
    return message([Kind.ARRAY, 0, dtype, shape, None], bytes(8))


def tensor_message(dtype, shape, requires_grad, elements):
    return message([Kind.TENSOR, 0, dtype, shape, None, requires_grad, False], elements)


def peak_memory_while_refusing(function, argument, match):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=match):
            function(argument)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_plain_values_come_back_equal():
    value = {"a": [None, True, 1.5, "é", b"\0"], 7: {-(2**63): 2**64 - 1}, None: {}, b"k": [], 0.5: ""}
    assert round_trip(value) == value
    assert decode(memoryview(encode(value))) == value


def test_subclasses_come_back_as_their_plain_base():
    number = enum.IntEnum("Number", "ONE").ONE
    word = enum.Enum("Word", {"A": "a"}, type=str).A
    ordered = collections.OrderedDict(x=1, y=2)
    ordered.move_to_end("x")
    point = collections.namedtuple("Point", "x y")(1, 2)
    result = round_trip((number, word, ordered, point, bytearray(b"b"), memoryview(b"ac")))
    assert result == (1, "a", {"y": 2, "x": 1}, (1, 2), b"b", b"ac")
    assert list(map(type, result)) == [int, str, collections.OrderedDict, tuple, bytearray, bytes]
    assert list(result[2]) == ["y", "x"]
    for plain in {"a": 1}, [1], 1.5, b"b" * 5000, bytearray(b"b"):
        result = round_trip(type("Subclass", (type(plain),), {})(plain))
        assert type(result) is type(plain) and result == plain
    assert round_trip({word: 1, point: 2}) == {"a": 1, (1, 2): 2}
    assert type(round_trip(np.ones(2).view(np.recarray))) is np.ndarray


def test_a_mappings_functions_are_left_behind():
    ordered = collections.OrderedDict(a=1)
    ordered.hook, ordered._metadata = len, {"version": 2}
    counts, ordered = round_trip([collections.defaultdict(lambda: 0, a=1), ordered])
    assert type(counts) is dict and counts == ordered == {"a": 1}
    assert vars(ordered) == {"_metadata": {"version": 2}}


def test_values_that_a_subclass_makes_on_demand_are_not_confused():
    class Boxing(dict):
        def items(self):
            return [(key, [value]) for key, value in super().items()]

    assert round_trip([Boxing(a=number) for number in range(9)]) == [{"a": [number]} for number in range(9)]


def test_an_object_may_hold_what_a_state_may():
    value = [{1, 2}, 1j, 2**64, -(2**63) - 1, "\ud800", {(1, 2): 3, frozenset(): 4}, range(3)]
    assert round_trip(value) == value


def test_an_object_is_copied_as_it_is_packed_and_each_time_that_it_is_unpacked():
    data = encode(x := np.ones(3))
    x[0] = decode(data)[1] = 7
    assert decode(data).tolist() == [1, 1, 1]


DTYPES = [
    *["?", "i1", "u8", "f2", ">f4", ">i8", "c16", "g", "S3", ">U2", "V5", "M8[ns]", ">m8[25s]"],
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e5m2,
    np.dtype(ml_dtypes.bfloat16).newbyteorder(),
    [("a", ">i2"), ("b", "f4", (2, 3)), ("c", [("d", ml_dtypes.bfloat16), (("title", "e"), "M8[D]")])],
    np.dtype([("a", "u1"), ("b", "f8")], align=True),
]


@pytest.mark.parametrize("dtype", [np.dtype(dtype) for dtype in DTYPES], ids=str)
def test_arrays_keep_their_dtype_shape_and_values(dtype):
    whole = np.zeros((3, 4), dtype)
    whole[...] = np.arange(12).reshape(3, 4).astype("u1").astype(dtype)
    for array in (whole, whole.T, whole[::-1, 1], whole[:0], whole[1, 2, ...]):
        (result,) = round_trip([array])
        assert type(result) is np.ndarray and result.flags.writeable and result.flags.aligned
        assert (result.dtype, result.shape) == (dtype, array.shape)
        assert (result == array).all()


@pytest.mark.parametrize(
    "scalar",
    [np.float64(0.1), np.int8(-3), np.True_, np.str_("ab"), np.str_(""), np.datetime64("2020"), ml_dtypes.bfloat16(3)],
    ids=repr,
)
def test_numpy_scalars_keep_their_type_as_values_and_as_keys(scalar):
    ((key, value),) = round_trip({scalar: scalar}).items()
    assert type(key) is type(value) is type(scalar)
    assert key == value == scalar


@pytest.mark.parametrize("dtype", ["bool", "int64", "bfloat16", "float32", "complex64"])
def test_tensors_keep_their_dtype_shape_and_values(torch, dtype):
    whole = torch.arange(12).reshape(3, 4).to(getattr(torch, dtype))
    for tensor in (whole, whole.T, whole[:, 1], whole[:0], whole[1, 2], whole[0].expand(2, 4)):
        result = round_trip({"t": tensor})["t"]
        assert type(result) is torch.Tensor and result.dtype == tensor.dtype
        assert torch.equal(result, tensor)


def test_tensors_keep_requires_grad_and_lazy_conjugates(torch):
    parameter = torch.nn.Parameter(torch.arange(3.0))
    result, doubled, conjugate = round_trip([parameter, parameter * 2, torch.tensor([1 + 2j]).conj()])
    assert type(result) is torch.nn.Parameter and result.requires_grad
    assert doubled.requires_grad and doubled.tolist() == [0, 2, 4]
    assert conjugate.tolist() == [1 - 2j]


def test_tensors_can_still_resize_on_both_sides(torch):
    tensor = torch.arange(4.0)
    round_trip(tensor).resize_(1000)
    tensor.resize_(1000)


def test_tied_tensors_stay_tied(torch):
    tensor = torch.arange(6.0)
    flat, square = round_trip([tensor, tensor.view(2, 3)])
    assert flat.data_ptr() == square.data_ptr() != tensor.data_ptr() and square.shape == (2, 3)


def test_tensors_that_are_not_dense_cpu_memory_are_refused(torch):
    for tensor in (torch.empty(2, device="meta"), torch.eye(2).to_sparse()):
        with pytest.raises(TypeError, match="dense tensor"):
            encode(tensor)
    with pytest.raises(ValueError, match="limit"):
        encode(torch.zeros(1).expand(2**40))


def test_torch_is_not_imported_without_a_tensor():
    code = (
        "import sys, numpy; from aiocoll._model.states import pack_object, unpack_object;"
        "unpack_object(pack_object([numpy.ones(2)])); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ValueError, match="needs torch"):
        decode(tensor_message("float32", [0], False, b""))


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (len, "builtin_function"),
        (enum.Enum("Colour", "RED").RED, "Colour"),
        (np.array([None]), "dtype object"),
        (np.zeros(1, [("a", "O")]), "dtype object"),
        (np.array(["a"], np.dtypes.StringDType()), "StringDType"),
        (np.ma.array([1], mask=[True]), "MaskedArray"),
        (msgspec.msgpack.Ext(0, b""), "Ext"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_encoded_is_a_type_error_that_names_it(value, name):
    with pytest.raises(TypeError, match=name):
        encode({"inside": [value]})


def test_a_cycle_is_refused_but_sharing_is_not():
    shared = [1]
    assert round_trip([shared, shared]) == [[1], [1]]
    shared.append({"again": shared})
    with pytest.raises(TypeError, match="list that contains itself"):
        encode(shared)
    subclass = type("Subclass", (list,), {})()
    subclass.append(subclass)
    with pytest.raises(TypeError, match="list that contains itself"):
        encode(subclass)


def test_nesting_is_limited_in_both_directions():
    assert round_trip(nested(MAX_NESTING)) == nested(MAX_NESTING)
    with pytest.raises(ValueError, match="nested"):
        encode(nested(MAX_NESTING + 1))
    node = 0
    for _ in range(MAX_NESTING + 1):
        node = [Kind.COLLECTION, 0, [node]]
    with pytest.raises(ValueError, match="nested"):
        decode(message(node))


def test_large_values_are_refused_before_they_are_copied():
    halves = [np.broadcast_to(np.uint8(fill), MAX_OBJECT_BYTES // 2) for fill in range(2)]
    gapped = np.broadcast_to(np.zeros(1, np.dtype("u1,f8", align=True)), MAX_OBJECT_BYTES)
    for value in halves, gapped, ["x" * 2**20] * 257, [[b"x" * 4096] * 256 for _ in range(257)]:
        assert peak_memory_while_refusing(encode, value, "limit") < 2**20


def test_the_limit_is_on_the_encoded_size(monkeypatch):
    monkeypatch.setattr(objects, "MAX_OBJECT_BYTES", 128)
    assert len(encode({bytes(112)})) == 128
    with pytest.raises(ValueError, match="limit"):
        encode({bytes(113)})


MALFORMED = {
    "empty": b"",
    "reserved byte": framed(b"\x92\x90\xc1"),
    "trailing bytes": framed(b"\x92\x90\x01\x02"),
    "list as a key": message([Kind.MAPPING, 0, [[Kind.COLLECTION, 0, []]], [0], None]),
    "bad UTF-8": framed(b"\x92\x90\xa1\xff"),
    "endless nesting": framed(b"\x91" * 5000),
    "lists that overstate their lengths": framed(b"\xdc\xff\xff" * 500 + bytes(70_000)),
    "outline past the data": (2**40).to_bytes(8),
    "buffers that overlap": framed(msgspec.msgpack.encode([[64, -64, 64], None]), bytes(64)),
    "timestamp": framed(b"\x92\x90\xd6\xff\0\0\0\1"),
    "unknown extension": message(msgspec.msgpack.Ext(9, b"")),
    "object dtype": array_message("|O8", [1]),
    "object field": array_message(["struct", [["a", "O", 0]], 8, False], [1]),
    "object subarray": array_message(["subarray", "O", [1]], [1]),
    "class that is no dtype": array_message(["ml_dtypes", "finfo", "<"], [1]),
    "shape past the data": array_message("<f8", [2**30]),
    "negative shape": array_message("<f8", [-1, -1]),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_malformed_bytes_are_a_value_error_and_take_little_memory(name):
    assert peak_memory_while_refusing(decode, MALFORMED[name], "malformed") < 2**20


def test_malformed_tensors_are_a_value_error(torch):
    for header in (["load", [1], False], ["float32", [2**40], False], ["int32", [1], True], ["qint32", [1], False]):
        with pytest.raises(ValueError, match="malformed"):
            decode(tensor_message(*header, bytes(4)))


def test_damaged_bytes_decode_or_are_a_value_error():
    data = encode({"a": [np.zeros(2, DTYPES[-2]), np.str_("ab"), 1.5], 3: np.ones((2, 1), "M8[s]")})
    rng = random.Random(0)
    for _ in range(3000):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.randrange(256)
        try:
            decode(damaged)
        except ValueError as error:
            assert "object received" in str(error)
