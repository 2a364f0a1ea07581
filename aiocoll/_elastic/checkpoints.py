"""When a job saves, and how its ranks share that work."""

import functools
import os
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from .._api.group import Group
from .._base import log
from .._base.threads import in_daemon_thread
from .._base.values import integer, printable
from .._model.pins import pin
from .._model.spec import digest, hex_digest
from .._net.messages import typed
from .._store.registrations import Place
from ..errors import CheckpointError
from .checkpoint_files import (
    Claim,
    Label,
    LaterStepError,
    Saved,
    Writer,
    confirm,
    count_shards,
    latest_confirmed,
    list_files,
    list_shards,
    read,
    shard_folder,
    sync_folder,
)
from .meeting import Intent, Report, Version
from .roster import Roster, until_all_know
from .state_copy import StateCopy

_EVERY = timedelta(minutes=10)


class _Outcome(NamedTuple):
    saved: bool = False
    failure: str | None = None
    lasting: bool = False  # the fault is the state's, so no later save would succeed either


class Checkpoints:
    """One rank's view of its folder, which other ranks may or may not share."""

    def __init__(self, folder: str | os.PathLike[str], every: int | timedelta | None) -> None:
        if not isinstance(folder, str | os.PathLike) or not str(folder).strip():
            raise TypeError(f"checkpoint must be the path of a folder, not {folder!r}")
        every = _EVERY if every is None else every
        if not isinstance(every, timedelta):
            if not hasattr(every, "__index__"):
                raise TypeError(f"checkpoint_every must be a number of steps or a timedelta, not {every!r}")
            every = integer(every, "checkpoint_every", 1, 2**63 - 1)
        elif every <= timedelta(0):
            raise ValueError(f"checkpoint_every must be positive, got {every}")
        self.folder, self._every = Path(folder).expanduser().absolute(), every
        self.stored: tuple[Saved, ...] = ()  # what the folder held when this rank entered
        self.found = -1  # the latest step of those that is confirmed
        self._loaded: Saved = -1, 0
        self._torn = self._is_sharded = False
        self._restart_clock(0)

    async def open(self, place: Place | None) -> None:
        """Make the folder. One that cannot be written is an error now, and not at the first save."""
        files = await in_daemon_thread(lambda: self._open(place))
        self.stored, self.found = tuple(files), latest_confirmed(files)

    def _open(self, place: Place | None) -> dict[Saved, Path]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._check_shards(place.shards if place else None)
            if place:
                self.folder, self._is_sharded = shard_folder(self.folder, place.shard, place.shards), True
                self.folder.mkdir(exist_ok=True)
                sync_folder(self.folder.parent.parent)
            tempfile.TemporaryFile(dir=self.folder).close()
            if not (found := self._list()):
                sync_folder(self.folder.parent)
        except OSError as error:
            reason = "it is a file" if self.folder.is_file() else error.strerror
            raise CheckpointError(f"{self.folder} cannot hold checkpoints: {reason}", str(self.folder)) from error
        return found

    def _list(self) -> dict[Saved, Path]:
        if self._is_sharded:
            return list_shards(self.folder)
        return {(step, 0): file for step, file in list_files(self.folder).items()}

    def _check_shards(self, shards: int | None) -> None:
        if ((saved := count_shards(self.folder)) or list_files(self.folder)) and saved != shards:
            then, now = (f"in {count} shards" if count else "not sharded" for count in (saved, shards))
            raise CheckpointError(
                f"the checkpoints in {self.folder} are {then}, and this job is {now}. Read the latest with "
                "aiocoll.load_checkpoint(), load it before the job, and give that another folder.",
                str(self.folder),
            )

    async def load(self, saved: Saved | None = None) -> tuple[Label, Any]:
        """Read a checkpoint that `open` found: by default the same as before."""

        def load() -> tuple[Label, Any]:
            if (file := self._list().get(self._loaded)) is None:
                raise CheckpointError(f"step {self._loaded[0]} has vanished from {self.folder}", str(self.folder))
            return read(file)

        self._loaded = saved or self._loaded
        return await in_daemon_thread(load)

    def is_loaded(self, version: Version) -> bool:
        return version == Version(0, self._loaded[0])

    async def confirm(self, saved: Saved) -> None:
        """Note that every shard of a save is there, and drop those of saves that were never finished."""
        if self._is_sharded:
            try:
                await in_daemon_thread(lambda: confirm(self.folder, saved))
            except OSError as error:
                log.error("step %d could not be confirmed in %s: %s", saved[0], self.folder, error)

    def check_step(self, step: int) -> None:
        """Refuse a step that the program has set, if the folder holds a later one."""
        if step < self.found:
            raise CheckpointError(
                f"job.step was set to {step}, but {self.folder} holds step {self.found}, which is never replaced. Set "
                "it only if job.step is 0, or give the job another folder.",
                str(self.folder),
            )

    def set_torn(self, torn: bool) -> None:
        """Note whether the program was interrupted while it applied a step, so that its state must not be saved."""
        self._torn = torn

    def check_entry(self, version: Version) -> None:
        """Refuse a folder that is ahead of the job that this rank has entered, and start the clock."""
        if Version(0, self.found) > version:
            raise CheckpointError(
                f"{self.folder} holds step {self.found}, but the job that this rank has joined is at step "
                f"{version.step}. Start the job again with this rank in it, or give it another folder.",
                str(self.folder),
            )
        self._restart_clock(version.step)

    def _restart_clock(self, step: int, provisional: bool = False) -> None:
        """Time the next save from now. A `provisional` one came before the next step, and may have to be made again."""
        self._step, self._time, self._provisional = step, time.monotonic(), provisional

    def is_due(self, step: int) -> bool:
        if step == self._step:
            return self._provisional
        if isinstance(self._every, timedelta):
            return time.monotonic() - self._time >= self._every.total_seconds()
        return step // self._every > self._step // self._every

    async def save(self, roster: Roster, copy: StateCopy, sources: list[Report], holds: bool, explicit: bool) -> None:
        """Save each shard's source's state, on all ranks together. One rank that holds it writes each folder.

        If none could, that is raised where the save was `explicit`. Otherwise the job goes on, and tries again later.
        """
        group, source = roster.world, sources[roster.shard]
        save = self._name_save([each.digest for each in sources])
        own = await self._write(group, copy, source, save, alone=False) if holds else _Outcome()
        # A saver that dies or freezes is noticed anyway, and one that lives may take as long as its disk does.
        outcomes: list[_Outcome] = typed(await group.all_gather_object(own, timeout=None), list[_Outcome])
        self._restart_clock(source.version.step, provisional=source.intent is not Intent.STEP)
        by_shard = [[outcomes[rank] for rank in column] for column in roster.layout.columns]
        if unsaved := [column for column in by_shard if not any(each.saved for each in column)]:
            await until_all_know(group)
        else:
            await self.confirm((source.version.step, save))
        self._conclude(own, unsaved[0] if unsaved else outcomes, explicit)

    async def save_alone(self, group: Group, copy: StateCopy, own: Report, explicit: bool) -> None:
        save = self._name_save(group._internal.local.view.id)  # which other shards that save now know too
        outcome = (await self._write(group, copy, own, save, alone=True))._replace(lasting=False)
        if not self._is_sharded:  # or it is not known whether those have
            self._restart_clock(own.version.step, provisional=True)
        self._conclude(outcome, [outcome], explicit)

    def _name_save(self, facts: Any) -> int:
        return digest(facts) | 1 if self._is_sharded else 0

    def _conclude(self, own: _Outcome, outcomes: list[_Outcome], explicit: bool) -> None:
        failed = [] if any(each.saved for each in outcomes) else [each for each in (own, *outcomes) if each.failure]
        if failed and (explicit or failed[0].lasting):
            raise CheckpointError(printable(failed[0].failure or ""), str(self.folder))
        if own.failure:
            log.error("%s", own.failure)

    async def _write(self, group: Group, copy: StateCopy, report: Report, save: int, alone: bool) -> _Outcome:
        """Claim and write this step's file. Cancelling drops the file, unless it is complete."""
        label = Label(report.version.step, report.digest, report.ended, save)
        writer = Writer(self.folder, label, hex_digest(group._internal.local.view.id), alone)
        failure = f"step {label.step} could not be saved in {self.folder}: "
        if self._torn:
            return _Outcome(failure=failure + "the loop was interrupted after the commit, so the update may be partial")
        try:
            if (claim := await in_daemon_thread(writer.claim)) is Claim.WON:
                packed = copy.pack()
                await in_daemon_thread(functools.partial(writer.write, packed, pin(packed.pieces)))
        except LaterStepError as error:
            return _Outcome(saved=True) if alone else _Outcome(failure=failure + str(error))
        except OSError as error:
            return _Outcome(failure=failure + (error.strerror or str(error)))
        except (TypeError, ValueError) as error:
            return _Outcome(failure=failure + str(error), lasting=True)
        finally:
            writer.release()
        return _Outcome(saved=claim is not Claim.LOST)
