"""The stand-in offers only what the real CuPy has, and punishes what the real libraries forbid."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
from nccl.rig import STAND_IN

LIST_NAMES = """
import inspect, json, types, numpy as np, cupy, cupy.cuda.nccl

def walk(path, value):
    yield path, value if "NCCL_" in path else None
    ours = inspect.ismodule(value) or isinstance(value, types.SimpleNamespace | type | cupy.cuda.Stream)
    for name, member in vars(value).items() if ours else ():
        home = member.__name__ if inspect.ismodule(member) else getattr(member, "__module__", path)
        borrowed = inspect.ismodule(value) and not home.startswith(path)
        if not name.startswith("_") and not borrowed:
            yield from walk(f"{path}.{name}", member)

names = dict(walk("cupy", cupy))
x = cupy.asarray(np.ones(1))
for path, instance in {"ndarray": x, "cuda.Device": x.device, "cuda.MemoryPointer": x.data,
                       "cuda.MemoryPool": cupy.get_default_memory_pool()}.items():
    names |= {f"cupy.{path}.{name}": None for name in vars(instance) if not name.startswith("_")}
print(json.dumps(names))
"""
FIND_NAMES = """
import functools, json, sys, cupy, cupy.cuda.nccl

assert not hasattr(cupy, "_STAND_IN") and cupy.cuda.nccl.available
for path, number in json.load(sys.stdin).items():
    found = functools.reduce(getattr, path.split(".")[1:], cupy)
    assert number is None or found == number, path
"""
START = """
import threading, numpy as np, cupy
from cupy.cuda import nccl

x, side = cupy.asarray(np.ones(4, "f4")), cupy.cuda.Stream(non_blocking=True)
"""
FORBIDDEN = {
    "launches from two threads at once": """
communicator = nccl.NcclCommunicator(1, nccl.get_unique_id(), 0)
arguments = x.data.ptr, x.data.ptr, 4, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, side.ptr
other = threading.Thread(target=communicator.allReduce, args=arguments)
communicator._enqueue = lambda calls: (other.start(), other.join())
communicator.allReduce(*arguments)
""",
    "a context on another device": "with cupy.cuda.Device(1): pass",
    "a context on another device: [0, 1]": """
cupy._rules.contexts.clear()
cupy.cuda.Device(1).use()
threading.Thread(target=[cupy.cuda.Event()].clear).start()
""",
    "kernels of two communicators in no order": """
side.launch_host_func(threading.Event.wait, threading.Event())
for stream in side.ptr, 0:
    y = cupy.asarray(np.ones(4, "f4"))
    nccl.NcclCommunicator(1, nccl.get_unique_id(), 0).broadcast(y.data.ptr, y.data.ptr, 4, nccl.NCCL_UINT8, 0, stream)
""",
    "an abort with a thread inside": """
def peer():
    cupy.cuda._current.device = 1
    nccl.NcclCommunicator(2, name, 1)._hear(0, "meet to send")
    communicator.abort()

name = nccl.get_unique_id()
threading.Thread(target=peer).start()
communicator = nccl.NcclCommunicator(2, name, 0)
communicator.send(x.data.ptr, 1, nccl.NCCL_UINT8, 1, 0)
""",
    "a lone destroy": """
def peer():
    cupy.cuda._current.device = 1
    nccl.NcclCommunicator(2, name, 1)

name, nccl._DESTROY_PATIENCE = nccl.get_unique_id(), 0.01
threading.Thread(target=peer).start()
nccl.NcclCommunicator(2, name, 0).destroy()
""",
    "memory is used on a stream that has not waited": """
y = x.copy()
with side:
    y.copy()
""",
}


def python(source, *, standin, given=None):
    environment = os.environ | ({"PYTHONPATH": os.pathsep.join([STAND_IN, *sys.path])} if standin else {})
    return subprocess.run([sys.executable, "-c", source], env=environment, input=given, capture_output=True, text=True)


@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy and NCCL, but no GPU")
def test_every_name_is_one_of_the_real_cupys():
    names = json.loads(python(LIST_NAMES, standin=True).stdout)
    assert {"cupy.cuda.nccl.NcclCommunicator.allGather", "cupy.cuda.runtime.eventRecord", "cupy.multiply"} < set(names)
    found = python(FIND_NAMES, standin=False, given=json.dumps(names))
    assert found.returncode == 0, found.stderr


@pytest.mark.parametrize("rule", FORBIDDEN)
def test_breaking_a_rule_ends_the_process(rule):
    ended = python(START + FORBIDDEN[rule], standin=True)
    assert ended.returncode == 70 and f"forbidden: {rule}" in ended.stderr, ended.stderr
