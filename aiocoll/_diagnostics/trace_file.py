"""One rank's record of one group, as AIOCOLL_TRACE stores it. Every version ever written must stay readable."""

import contextlib
import hashlib
import json
import logging
import os
import secrets
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, get_type_hints

from .._base.machine import machine_id
from .._base.values import finite, printable
from .._model.spec import Facts
from ..errors import Error
from .diagnosis import Fault, blamed

if TYPE_CHECKING:
    from .._runtime.communicator import Mesh

log = logging.getLogger("aiocoll")

FORMAT, VERSION = "aiocoll-trace", 1
MERGED_FORMAT = "aiocoll-timeline"


class Process(NamedTuple):
    key: str  # the same in all of its groups, and in no other job
    host: str
    pid: int


class Span(NamedTuple):
    """A call. `seq` is None for a send or a receive, and `ended` is None while it is pending."""

    seq: int | None
    name: str
    text: str
    site: str
    started: float
    ended: float | None
    failed: bool


class Record(NamedTuple):
    """Times are seconds on the monotonic clock that `clock` names, but `unix_time` is `written` by the wall clock."""

    group_id: str
    group: str
    rank: int
    clock: str
    opened: float
    written: float
    unix_time: float
    fault: str | None
    blamed: list[int]
    members: list[Process]
    calls: list[Span]


def trace_directory() -> Path | None:
    """Absolute, so that the program may change its working directory."""
    name = os.environ.get("AIOCOLL_TRACE", "").strip()
    return Path(name).expanduser().absolute() if name else None


def write(mesh: "Mesh", directory: Path | None) -> None:
    """From any thread. Never raises: a trace is not worth a job."""
    if directory is None:
        return
    try:
        record = _capture(mesh)
        lists = {name: [each._asdict() for each in getattr(record, name)] for name in ("members", "calls")}
        directory.mkdir(parents=True, exist_ok=True)
        document = {"format": FORMAT, "version": VERSION, **record._asdict(), **lists}
        save(document, directory / f"{mesh.id}-rank{mesh.rank}.json")
    except Exception as error:
        log.warning("rank %d could not write its trace of group %r to %s: %s", mesh.rank, mesh.name, directory, error)


def save(document: dict[str, Any], path: Path) -> None:
    """Readers see the old file or the new one, never a part."""
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        draft.write_text(json.dumps(document, allow_nan=False))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _capture(mesh: "Mesh") -> Record:
    calls = []
    for seq, _, packed, file, line, started, ended, failed in mesh.core.history():
        facts, site = Facts.unpack(packed), f"{file.decode(errors='replace')}:{line}" if file else "an unknown place"
        calls.append(Span(seq or None, facts.name, facts.text, site, started, finite(ended), failed))
    raw = mesh.core.fault()
    return Record(
        group_id=mesh.id,
        group=mesh.name,
        rank=mesh.rank,
        clock=_clock(),
        opened=mesh.opened,
        written=time.monotonic(),
        unix_time=time.time(),
        fault=str(mesh.error(at_fault=True)) if raw else None,
        blamed=blamed(Fault.read(raw)) if raw else [],
        members=[Process(_digest(card["local_name"]), card["host"], card["pid"]) for card in mesh.cards],
        calls=calls,
    )


def _clock() -> str:
    with contextlib.suppress(OSError):  # a time namespace shifts the monotonic clock; older kernels have none
        return _digest(machine_id() + Path("/proc/self/timens_offsets").read_text())
    return _digest(machine_id())


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def read(path: Path) -> Record | None:
    """None for the output of an earlier merge. Raises `Error` for any other file that is not a record."""
    try:
        match document := json.loads(path.read_bytes()):
            case {"otherData": {"format": format}} if format == MERGED_FORMAT:
                return None
            case {"format": format, "version": int(version)} if format == FORMAT and version > VERSION:
                problem = f"has trace version {version}, and this aiocoll reads up to {VERSION}. Upgrade aiocoll"
            case {"format": format, "version": 1} if format == FORMAT:
                return _parse(document)
            case _:
                problem = "is not an aiocoll trace. Move it out of the directory"
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    except (ValueError, RecursionError) as error:
        problem = f"is damaged, or is not an aiocoll trace ({error}). Move it out of the directory"
    raise Error(printable(f"{path} {problem}."))


def _parse(document: Any) -> Record:
    record: Record = _build(Record, document)
    if not all(0 <= rank < len(record.members) for rank in (record.rank, *record.blamed)):
        raise ValueError("a rank is out of range")
    return record


_FIELDS = {kind: get_type_hints(kind) for kind in (Process, Span, Record)}


def _build(kind: Any, value: Any, name: str = "the record") -> Any:
    """Check JSON against the annotations above, and ignore fields that they do not name."""
    if kind in _FIELDS:
        if isinstance(value, dict):
            return kind(*(_build(hint, value.get(field, ...), field) for field, hint in _FIELDS[kind].items()))
    elif getattr(kind, "__origin__", None) is list:
        if isinstance(value, list):
            return [_build(kind.__args__[0], each, name) for each in value]
    elif type(value) in (int, float):
        if abs(value) < 1e11 and (isinstance(value, kind) or issubclass(float, kind)):  # also refuses NaN
            return value
    elif isinstance(value, kind):
        return value
    raise ValueError(f"{name} is missing or malformed")
