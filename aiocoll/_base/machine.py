"""Tells apart processes and machines, and finds the processor time and memory that a process may use."""

import contextlib
import functools
import os
import re
import resource
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


@functools.cache
def machine_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def network_id() -> str:
    """An id that is equal for threads that share a loopback interface."""
    return f"{machine_id()}/{os.stat('/proc/thread-self/ns/net').st_ino}"


@functools.cache
def process_id() -> str:
    """An id that no other process has, unlike a pid and a host's name, which containers share."""
    return secrets.token_hex(8)


os.register_at_fork(after_in_child=process_id.cache_clear)


class Quota(NamedTuple):
    """A cap on the processor time of all the processes in a cgroup, as Docker's --cpus and a pod's limit set."""

    cores: float
    cgroup: str  # the same for all of them, wherever each has it mounted


def cpu_quota(proc: Path = Path("/proc/self")) -> Quota | None:
    """The tightest CPU quota that this process can see."""
    quotas = []
    for directory in _cgroups(proc):
        with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
            if (unified := directory / "cpu.max").exists():
                time, period = map(int, unified.read_text().split())
            else:
                time, period = (int((directory / f"cpu.cfs_{name}_us").read_text()) for name in ("quota", "period"))
            if time > 0:
                quotas.append(Quota(time / period, f"{(status := directory.stat()).st_dev}/{status.st_ino}"))
    return min(quotas, default=None)


def _cgroups(proc: Path) -> Iterator[Path]:
    """This process's cgroups and those above them, in version 2's hierarchy and in version 1's cpu controller."""
    try:
        memberships, mounts = (os.fsdecode((proc / name).read_bytes()).splitlines() for name in ("cgroup", "mountinfo"))
    except OSError:
        return
    paths = {}
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if not controllers or "cpu" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in mounts:
        _, _, _, root, point, *_, kind, _, options = map(_unescape, line.split(" "))
        if kind in paths and (kind == "cgroup2" or "cpu" in options.split(",")) and paths[kind].is_relative_to(root):
            below = paths[kind].relative_to(root)
            yield from (Path(point, each) for each in (below, *below.parents))


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def raise_descriptor_limit() -> None:
    """Raise the soft limit on descriptors, which is too low for many ranks, to the hard one. Children inherit it."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def usable_cores() -> float:
    cores, quota = len(os.sched_getaffinity(0)), cpu_quota()
    return min(cores, quota.cores) if quota else cores


def free_memory() -> int:
    """The bytes that this process could still get, from the machine and from its cgroups of version 2."""
    room = [int(re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[0]) << 10]
    for directory in _cgroups(Path("/proc/self")):
        with contextlib.suppress(OSError, ValueError, IndexError):  # there is no such file, or it says "max"
            limit, used = (int((directory / f"memory.{name}").read_text()) for name in ("max", "current"))
            cached = re.findall(r"^inactive_file (\d+)", (directory / "memory.stat").read_text(), re.MULTILINE)[0]
            room.append(limit - used + int(cached))
    return min(room)
