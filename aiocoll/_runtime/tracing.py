"""Writes a group's recent calls to the directory that AIOCOLL_TRACE names."""

import contextlib
import time
from pathlib import Path

from .._base import log
from .._base.machine import machine_id
from .._base.values import env, finite
from .._diagnostics import trace_file
from .._diagnostics.diagnosis import blamed, site_of
from .._diagnostics.trace_file import Call, Process, Record
from .._model.spec import Summary, hex_digest
from .local_group import PAIR, LocalGroup


def trace_directory() -> Path | None:
    """The directory that AIOCOLL_TRACE names, made absolute so that the program may change its working directory."""
    name = env("AIOCOLL_TRACE")
    return Path(name).expanduser().absolute() if name else None


def write_trace(group: LocalGroup, directory: Path | None) -> None:
    """Write a group's trace, from any thread. It never raises: a trace is not worth a job."""
    try:
        if directory is not None and group.view.name != PAIR:
            trace_file.write(_capture(group), directory)
    except Exception as error:
        name = group.view.name
        log.warning("rank %d could not write its trace of group %r to %s: %s", group.rank, name, directory, error)


def recent_calls(group: LocalGroup, ended_too: bool = True) -> list[Call]:
    """List the calls that are pending and perhaps those that have lately ended, oldest first."""
    calls = []
    for seq, peer, summary, file, line, started, ended, failed, key, late, met in group.core.history(ended_too):
        call = Summary.unpack(summary, key)
        facts = seq or None, call.name, call.text, site_of(file, line), started, finite(ended), failed
        if key:
            calls.append(Call(*facts, repr(call.key), tuple(late), finite(met - started)))
        else:
            calls.append(Call(*facts, peer=peer if peer >= 0 else None))
    return calls


def _capture(group: LocalGroup) -> Record:
    broken = group.faults.found()
    return Record(
        group_id=group.view.id,
        group=group.view.name,
        rank=group.rank,
        clock=_clock(),
        opened=group.opened,
        written=time.monotonic(),
        unix_time=time.time(),
        fault=str(group.faults.error(at_fault=True)) if broken else None,
        blamed=blamed(group.faults.fault()) if broken else [],
        members=[Process(hex_digest(peer.local_name), peer.host, peer.pid) for peer in group.view.peers],
        calls=recent_calls(group),
    )


def _clock() -> str:
    with contextlib.suppress(OSError):  # a time namespace shifts the monotonic clock; older kernels have none
        return hex_digest(machine_id() + Path("/proc/self/timens_offsets").read_text())
    return hex_digest(machine_id())
