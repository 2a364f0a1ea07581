"""One rank's record of one group, as AIOCOLL_TRACE stores it. Every version ever written must stay readable."""

import json
import re
import secrets
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import msgspec

from .._base.values import printable
from ..errors import Error

FORMAT, VERSION = "aiocoll-trace", 1
MERGED_FORMAT = "aiocoll-timeline"
CALLS_KEPT = 1024  # by the engine, of those that have ended

# The bounds refuse NaN, and whatever would overflow in a report.
Time: TypeAlias = Annotated[float, msgspec.Meta(gt=-1e11, lt=1e11)]
Number: TypeAlias = Annotated[int, msgspec.Meta(gt=-(10**11), lt=10**11)]


class Process(msgspec.Struct, frozen=True):
    key: str  # the same in all of its groups, and in no other job
    host: str
    pid: Number


class Call(msgspec.Struct, frozen=True):
    """One call in a trace. `seq` is None for a message or a keyed call, and `ended` is None while it is pending."""

    seq: Number | None
    name: str
    text: str
    site: str
    started: Time
    ended: Time | None
    failed: bool
    key: str | None = None  # as Python would write it
    late: tuple[int, ...] = ()  # the ranks that had not made a keyed call; or, if all had, the last to
    waited: Time | None = None  # for that one
    peer: int | None = None  # of a message


class Record(msgspec.Struct, frozen=True):
    """One rank's trace of one group.

    Times are seconds on the monotonic clock that `clock` names, but `unix_time` is `written` by the wall clock.
    """

    group_id: str
    group: str
    rank: int
    clock: str
    opened: Time
    written: Time
    unix_time: Time
    fault: str | None
    blamed: list[int]
    members: list[Process]
    calls: list[Call]


def save(document: dict[str, Any], path: Path) -> None:
    """Write a file atomically. Readers see the old file or the new one, never a part."""
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        draft.write_text(json.dumps(document, allow_nan=False))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write(record: Record, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    document = {"format": FORMAT, "version": VERSION, **msgspec.to_builtins(record)}
    save(document, directory / f"{record.group_id}-rank{record.rank}.json")


def read(path: Path) -> Record | None:
    """Read a trace file.

    None for the output of an earlier merge. Raises `Error` for any other file that is not a record.
    """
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
    try:
        record = msgspec.convert(document, Record)
    except msgspec.ValidationError as error:
        field = re.search(r"(?<=field `)\w+|\w+(?=(\[\d+\])?`$)", str(error))
        raise ValueError(f"{field[0] if field else 'the record'} is missing or malformed") from None
    ranks = record.rank, *record.blamed, *(rank for call in record.calls for rank in (*call.late, call.peer or 0))
    if not all(0 <= rank < len(record.members) for rank in ranks):
        raise ValueError("a rank is out of range")
    return record
