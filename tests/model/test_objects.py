import collections
import enum
import random
import subprocess
import sys
import tracemalloc

import ml_dtypes
import msgpack
import numpy as np
import pytest

from aiocoll._model import objects
from aiocoll._model.objects import MAX_NESTING, MAX_OBJECT_BYTES, decode, encode


def round_trip(value):
    return decode(encode(value))


def nested(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


def extension(code, header, elements=b""):
    packed = msgpack.packb(header)
    return msgpack.packb(msgpack.ExtType(code, len(packed).to_bytes(4) + packed + elements))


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


def test_tuples_and_subclasses_come_back_plain():
    number = enum.IntEnum("Number", "ONE").ONE
    word = enum.Enum("Word", {"A": "a"}, type=str).A
    ordered = collections.OrderedDict(x=1, y=2)
    ordered.move_to_end("x")
    point = collections.namedtuple("Point", "x y")(1, 2)
    result = round_trip((number, word, ordered, point, bytearray(b"b"), memoryview(b"ac")))
    assert result == [1, "a", {"y": 2, "x": 1}, [1, 2], b"b", b"ac"]
    assert list(result[2]) == ["y", "x"]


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


def test_tensors_that_are_not_dense_cpu_memory_are_refused(torch):
    for tensor in (torch.empty(2, device="meta"), torch.eye(2).to_sparse()):
        with pytest.raises(TypeError, match="Tensor"):
            encode(tensor)
    with pytest.raises(ValueError, match="limit"):
        encode(torch.zeros(1).expand(2**40))


def test_torch_is_not_imported_without_a_tensor():
    code = (
        "import sys, numpy; from aiocoll._model.objects import decode, encode;"
        "decode(encode([numpy.ones(2)])); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ValueError, match="needs torch"):
        decode(extension(2, ["float32", [0], False]))


@pytest.mark.parametrize(
    ("value", "name"),
    [
        ({1, 2}, "set"),
        (1j, "complex"),
        (memoryview(b"abc")[::2], "memoryview"),
        (len, "builtin_function"),
        (2**64, "int"),
        (-(2**63) - 1, "int"),
        ("\ud800", "str"),
        ({(1, 2): 3}, "tuple"),
        ({frozenset(): 3}, "frozenset"),
        (np.array([None]), "object"),
        (np.zeros(1, [("a", "O")]), "object"),
        (np.array(["a"], np.dtypes.StringDType()), "StringDType"),
        (np.ma.array([1], mask=[True]), "MaskedArray"),
        (msgpack.ExtType(0, b""), "ExtType"),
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


def test_nesting_is_limited_in_both_directions():
    assert round_trip(nested(MAX_NESTING)) == nested(MAX_NESTING)
    with pytest.raises(ValueError, match="nested"):
        encode(nested(MAX_NESTING + 1))
    with pytest.raises(ValueError, match="nested"):
        decode(msgpack.packb(nested(MAX_NESTING + 1)))


def test_large_arrays_are_refused_before_they_are_copied():
    half = np.broadcast_to(np.uint8(0), MAX_OBJECT_BYTES // 2)
    assert peak_memory_while_refusing(encode, [half, half], "limit") < 2**20


def test_the_limit_is_on_the_encoded_size(monkeypatch):
    monkeypatch.setattr(objects, "MAX_OBJECT_BYTES", 100)
    assert len(encode(bytes(98))) == 100
    with pytest.raises(ValueError, match="limit"):
        encode(bytes(99))
    with pytest.raises(ValueError, match="limit"):
        decode(msgpack.packb(bytes(99)))


MALFORMED = {
    "empty": b"",
    "reserved byte": b"\xc1",
    "trailing bytes": b"\x01\x02",
    "list as a key": b"\x81\x90\x00",
    "bad UTF-8": b"\xa1\xff",
    "endless nesting": b"\x91" * 5000,
    "lists that overstate their lengths": b"\xdc\xff\xff" * 500 + bytes(70_000),
    "timestamp": msgpack.packb(msgpack.Timestamp(1)),
    "unknown extension": extension(9, []),
    "object dtype": extension(0, ["|O8", [1]], bytes(8)),
    "object field": extension(0, [["struct", [["a", "O", 0]], 8, False], [1]], bytes(8)),
    "object subarray": extension(0, [["subarray", "O", [1]], [1]], bytes(8)),
    "class that is no dtype": extension(0, [["ml_dtypes", "finfo", "<"], [1]], bytes(8)),
    "shape past the data": extension(0, ["<f8", [2**30]], bytes(8)),
    "negative shape": extension(0, ["<f8", [-1, -1]], bytes(8)),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_malformed_bytes_are_a_value_error_and_take_little_memory(name):
    assert peak_memory_while_refusing(decode, MALFORMED[name], "malformed") < 2**20


def test_malformed_tensors_are_a_value_error(torch):
    for header in (["load", [1], False], ["float32", [2**40], False], ["int32", [1], True], ["qint32", [1], False]):
        with pytest.raises(ValueError, match="malformed"):
            decode(extension(2, header, bytes(4)))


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
