"""The rules of docs/internals/architecture.md that import-linter cannot hold."""

import ast
import enum
import gc
import re
from pathlib import Path

import pytest

from aiocoll._engine import native
from aiocoll._membership.machine import Membership

PACKAGE = Path(__file__).parents[1] / "aiocoll"
ENGINE = PACKAGE / "_engine"
WAY_IN = "_internal"  # from a public object to the one that the package itself uses
ENGINE_LAYERS = [
    "kernels",
    "base",
    "links",
    "control",
    "calls",
    "offload",
    "messages",
    "collectives",
    "group",
    "thread",
    "python",
]


def defined_in(tree):
    """The attributes and methods of the module's own classes, inherited ones too."""
    names = set()
    for cls in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for node in ast.walk(cls):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                names.add(node.name)
            elif isinstance(node, ast.Attribute) and is_self(node.value):
                names.add(node.attr)
        for statement in cls.body:
            targets = getattr(statement, "targets", [getattr(statement, "target", None)])
            names |= {target.id for target in targets if isinstance(target, ast.Name)}
    return names


def is_self(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def trespasses(sources):
    """Where a module writes an attribute that another defines, or reads or imports a private name of another's."""
    gc.collect()  # in Python 3.11 a parse fails if a finalizer formats a traceback in the middle of it
    trees = {name: ast.parse(text) for name, text in sources.items()}
    owned = {name: defined_in(tree) for name, tree in trees.items()}
    ours = set().union(*owned.values())
    for name, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level and node.module:
                yield from (f"{name}: {alias.name}" for alias in node.names if alias.name.startswith("_"))
            elif isinstance(node, ast.Attribute) and not is_self(node.value) and node.attr in ours - owned[name]:
                private = node.attr.startswith("_") and not node.attr.endswith("__") and node.attr != WAY_IN
                if private or not isinstance(node.ctx, ast.Load):
                    yield f"{name}: {node.attr}"


def test_no_module_writes_anothers_attributes_or_reads_its_private_ones():
    sources = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}
    assert set(trespasses(sources)) == {"_backends/threaded.py: context"}  # which is how the public Backend is set up


@pytest.mark.parametrize("line", ["a.size = 1", "a.size += 1", "print(a._hidden)", "from .a import _hidden"])
def test_that_check_can_fail(line):
    owner = "class A:\n    def __init__(self):\n        self.size = self._hidden = 0"
    assert list(trespasses({"a": owner, "b": line})) and not list(trespasses({"a": owner, "b": "print(a.size)"}))


def test_nothing_outside_the_membership_machine_can_reach_its_parts():
    """It holds them privately, which the test above guards, and hands none of them out."""
    machine = Membership(0, 3, 6)
    public = [getattr(machine, name) for name in dir(machine) if not name.startswith("_")]
    assert len(public) > 5 and not [each for each in public if type(each).__module__.startswith("aiocoll")]
    outside = (path for path in PACKAGE.rglob("*.py") if path.parent.name != "_membership")
    imported = {name for path in outside for name in re.findall(r"_membership\.(\w+) import", path.read_text())}
    assert imported == {"electorate", "events", "machine", "messages"}


def includes():
    for path in ENGINE.glob("*/*.[hc]*"):
        if path.suffix != ".pyc":
            for folder, name in re.findall(r'#include "(\w+)/(\w+)\.h"', path.read_text()):
                yield path, folder, name


def test_the_engines_folders_are_layers():
    assert {path.parent.name for path, _, _ in includes()} == set(ENGINE_LAYERS)
    for path, folder, _ in includes():
        assert ENGINE_LAYERS.index(folder) <= ENGINE_LAYERS.index(path.parent.name), path


def test_only_its_binding_knows_a_kind_of_link():
    users = {path.name for path, _, name in includes() if name.endswith("_link") and path.stem != name}
    assert users == {"py_links.cpp"}


def test_the_stub_lists_the_engines_enums_as_they_are():
    listed = re.findall(r'enum\.IntEnum\(\s*"(\w+)", "([\w ]+)"\s*\)', (ENGINE / "native.pyi").read_text())
    bound = {name: list(kind.__members__) for name, kind in vars(native).items() if isinstance(kind, enum.EnumType)}
    assert {name: members.split() for name, members in listed} == bound
