"""A live job or pool, as `aiocoll status` shows it. These are the fields of `--json`, which formats.md describes."""

from typing import Literal

import msgspec

VERSION = 1


class Host(msgspec.Struct):
    host: str
    pid: int


class Call(msgspec.Struct):
    call: str
    group: str | None
    site: str | None
    seconds: float
    waits_for: list[int]


class MemberOverview(msgspec.Struct):
    id: int
    host: str
    pid: int
    role: str | None
    rank: int | None
    problem: str | None
    calls: list[Call]
    last_call: Call | None
    keys_waiting: int
    bytes_per_second: float | None
    waiting_share: float | None
    stats: dict[str, float]


class Change(msgspec.Struct):
    time: float
    step: int | None
    event: str
    reason: str | None
    id: int
    host: str
    pid: int
    role: str | None


class BrokenGroup(msgspec.Struct):
    group: str
    error: str


class Overview(msgspec.Struct, kw_only=True):
    kind: Literal["job", "pool"]
    name: str
    weights: str | None = None
    store: str
    step: int | None
    retries: int | None
    steps_per_second: float | None
    seconds_since_step: float | None
    bytes_per_second: float | None
    members: list[MemberOverview]
    slowest: list[int]
    waiting_for: list[int]
    deadlocked: list[int]
    broken: list[BrokenGroup]
    changes: list[Change]
    applicants: list[Host] = []
    idle_launchers: int = 0


class Report(msgspec.Struct, kw_only=True):
    version: int = VERSION
    time: float
    jobs: list[Overview]
    pools: list[Overview]
    errors: list[str]
