"""Type checkers know what each call gives, and editors offer the names of reductions and transports."""

import ast
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from aiocoll._api.calls import Calls
from aiocoll._model.collectives import REDUCTIONS

ROOT = Path(__file__).parents[2]
STUB = {
    node.name: node
    for node in ast.parse((ROOT / "aiocoll/_api/signatures.pyi").read_text()).body
    if isinstance(node, ast.ClassDef)
}


@pytest.mark.parametrize(
    "command", [["mypy", "--strict"], ["pyright", "--pythonpath", sys.executable]], ids=["mypy", "pyright"]
)
def test_results_have_the_types_of_their_arrays(command):
    pytest.importorskip(command[0]), pytest.importorskip("torch")
    program = Path(__file__).with_name("typed_program.py")
    done = subprocess.run([sys.executable, "-m", *command, program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_stub_has_every_call_with_its_arguments():
    calls = {name: inspect.signature(call).parameters for name, call in inspect.getmembers(Calls) if name[0] != "_"}
    assert {method.name for method in STUB["AwaitableCalls"].body} == set(calls)
    for method in STUB["AwaitableCalls"].body:
        names = [each.arg for each in method.args.args + method.args.kwonlyargs]
        if rest := method.args.kwarg:
            classes = dict.fromkeys([rest.annotation.slice.id, "_Common"])
            names += [field.target.id for name in classes for field in STUB[name].body]
        assert names == list(calls[method.name])


def test_a_blocking_call_gives_what_its_future_would():
    for future, blocking in zip(STUB["AwaitableCalls"].body, STUB["BlockingCalls"].body, strict=True):
        assert re.sub(r"-> Work\[(.*)\]:", r"-> \1:", ast.unparse(future)) == ast.unparse(blocking)


@pytest.fixture(scope="module")
def complete():
    """Asks pyright's language server, as an editor does, what may stand between the quotes of a line."""
    pytest.importorskip("pyright")
    command = [Path(sys.executable).with_name("pyright-langserver"), "--stdio"]

    def send(method, params, **id):
        body = json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **id}).encode()
        server.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        server.stdin.flush()
        while id:
            length, _ = int(server.stdout.readline().split()[1]), server.stdout.readline()
            if "result" in (message := json.loads(server.stdout.read(length))):
                return message["result"]

    def complete(line):
        document, text = (
            {"uri": (ROOT / "unsaved.py").as_uri()},
            f"import aiocoll\ndef f(group: aiocoll.Group):\n {line}",
        )
        send("textDocument/didOpen", {"textDocument": {**document, "languageId": "python", "version": 1, "text": text}})
        position = {"line": 2, "character": line.index('""') + 2}
        items = send("textDocument/completion", {"textDocument": document, "position": position}, id=1)["items"]
        send("textDocument/didClose", {"textDocument": document})
        return {item["label"].strip('"') for item in items}

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        send("initialize", {"processId": None, "rootUri": ROOT.as_uri(), "capabilities": {}}, id=0)
        send("initialized", {})
        yield complete
        send("exit", {})


@pytest.mark.parametrize("call", ['all_reduce([], "")', 'reduce([], op="")', 'blocking.reduce_scatter([], "")'])
def test_an_editor_offers_the_reductions(complete, call):
    assert complete(f"group.{call}") == set(REDUCTIONS)


@pytest.mark.parametrize("entry", ["init", "join"])
def test_an_editor_offers_the_transports(complete, entry):
    assert complete(f'aiocoll.{entry}(transport="")') == {"auto", "tcp"}
