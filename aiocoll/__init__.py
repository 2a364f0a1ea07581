"""Collective communication for asyncio: every collective is a future."""

import asyncio as _asyncio
import os as _os

from . import _engine, backend
from ._api.blocking_group import BlockingGroup
from ._api.group import Group
from ._api.init import init, join, run
from ._api.work import Work
from ._elastic.blocking import BlockingJob, BlockingStep
from ._elastic.checkpoint_files import load_checkpoint
from ._elastic.entering import elastic
from ._elastic.job import Job
from ._elastic.step import Step
from ._model.member import Member
from ._pool.pool import Pool, pool
from ._pool.roster import Change
from ._store.server import serve_store
from ._store.store import Store, connect_store
from ._weights.publisher import Publisher
from ._weights.shards import Shard, Shards
from ._weights.subscription import Subscription, Update
from .errors import (
    AbandonedError,
    AbortedError,
    AuthError,
    CheckpointError,
    DeviceError,
    DivergedError,
    Error,
    GroupError,
    InitTimeoutError,
    JobFinishedError,
    KeyTimeoutError,
    LeftError,
    MismatchError,
    OpTimeoutError,
    PeerLostError,
    StoreError,
)

__version__ = "0.1.0"
__all__ = [
    "AbandonedError",
    "AbortedError",
    "AuthError",
    "BlockingGroup",
    "BlockingJob",
    "BlockingStep",
    "Change",
    "CheckpointError",
    "DeviceError",
    "DivergedError",
    "Error",
    "Group",
    "GroupError",
    "InitTimeoutError",
    "Job",
    "JobFinishedError",
    "KeyTimeoutError",
    "LeftError",
    "Member",
    "MismatchError",
    "OpTimeoutError",
    "PeerLostError",
    "Pool",
    "Publisher",
    "Shard",
    "Shards",
    "Step",
    "Store",
    "StoreError",
    "Subscription",
    "Update",
    "Work",
    "backend",
    "connect_store",
    "elastic",
    "init",
    "join",
    "load_checkpoint",
    "pool",
    "run",
    "serve_store",
]

Member.__module__ = __name__  # so that a pickled one names no private module

_engine.skip_frames_under(_os.path.dirname(__file__) + _os.sep)
_engine.skip_frames_under(_asyncio.tasks.__file__)
_engine.stop_at_frames_under(_asyncio.events.__file__)
_engine.stop_at_frames_under(_asyncio.runners.__file__)  # uvloop has no frames of its own
