"""A folder of checkpoints, one file for each step. The manual has the format. All of this blocks."""

import contextlib
import enum
import os
import re
import struct
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np
import xxhash

from .._base.values import printable
from .._engine import Pins
from .._model import states
from ..errors import CheckpointError
from . import dtensors

FORMAT_VERSION = 1
_MAGIC = b"AIOCOLLC"
_HEADER = struct.Struct(
    ">8sIIQQQQ16x"
)  # magic, version, flags, step, the state's digest, the payload's length, the save
_CHECKSUM_BYTES = 8
_ENDED = 1  # a flag
_NAME = re.compile(r"step-(\d+)\.(ckpt|unconfirmed|\w+\.partial)")
_SHARD_NAME = re.compile(r"shard-(\d+)-of-(\d+)")
_UNCONFIRMED = ".unconfirmed"
_KEPT = 2
_CHUNK = 1 << 20  # small enough to stay in the cache from its copy to its write
_FLUSH_EVERY = 16 << 20
_STALLED, _POLL_INTERVAL = 10.0, 0.02  # when waiting for another rank's file


class Label(NamedTuple):
    """What a file's header says of its state."""

    step: int
    digest: int
    ended: bool  # as in a meeting's report
    save: int = 0  # the same in all the shards that were saved together, since a step may be saved twice


Saved: TypeAlias = tuple[int, int]  # a step and a `save`


def load_checkpoint(path: str | os.PathLike[str]) -> tuple[int, Any]:
    """Return the step and the state of the latest checkpoint in a folder, or of one file in it.

    The state has each object's `state_dict()` in place of the object. That of a job with `replica=` has whole tensors
    for its DTensors and shard 0's other values, or if it had no DTensor is a list of the shards' states. Raises
    `FileNotFoundError` if there is none, and `CheckpointError` if a file is damaged. It blocks, and needs no job.
    """
    file = Path(path).expanduser()
    if file.is_dir() and (shards := count_shards(file)):
        return _load_shards(file, shards)
    while file.is_dir():
        if not (found := list_files(file)):
            raise FileNotFoundError(f"there is no checkpoint in {file}")
        try:
            return load_checkpoint(latest := found[max(found)])
        except FileNotFoundError:
            if os.path.lexists(latest):  # or a running job has replaced it meanwhile
                raise
    label, contents = read(file)
    return label.step, contents["state"]


def _load_shards(folder: Path, shards: int) -> tuple[int, Any]:
    folders = [shard_folder(folder, shard, shards) for shard in range(shards)]
    while True:
        found = [list_shards(each) if each.is_dir() else {} for each in folders]
        saved = max(set.intersection(*map(set, found)), default=(-1, 0))
        if (confirmed := max(map(latest_confirmed, found))) > saved[0]:
            raise CheckpointError(f"{folder} lacks some shards of step {confirmed}", str(folder))
        if saved[0] < 0:
            raise FileNotFoundError(f"there is no checkpoint in {folder}")
        try:
            return saved[0], dtensors.join([read(files[saved])[1]["state"] for files in found])
        except FileNotFoundError as error:
            if os.path.lexists(error.filename):  # or a running job has replaced it meanwhile
                raise


def shard_folder(folder: Path, shard: int, shards: int) -> Path:
    return folder / f"shard-{shard}-of-{shards}"


def count_shards(folder: Path) -> int | None:
    """Return how many shards the checkpoints in a folder are cut in, if it has any that are."""
    matches = (match for name in os.listdir(folder) if (match := _SHARD_NAME.fullmatch(name)))
    return next((int(match[2]) for match in matches if list_shards(folder / match[0])), None)


def list_files(folder: Path, suffix: str = ".ckpt") -> dict[int, Path]:
    return {step: file for step, file in _entries(folder) if file.suffix == suffix}


def list_shards(folder: Path) -> dict[Saved, Path]:
    """Return a shard's files. Each is unconfirmed until all the others of its save are known to be there."""
    found = {}
    for step, file in _entries(folder):
        if file.suffix != ".partial":
            with contextlib.suppress(FileNotFoundError), open(file, "rb") as stream:
                try:
                    found[step, _read_header(stream)[0].save] = file
                except ValueError:  # it then matches no other shard's
                    found[step, -1 - zlib.crc32(os.fsencode(file))] = file
    return found


def latest_confirmed(files: dict[Saved, Path]) -> int:
    return max((step for (step, _), file in files.items() if file.suffix == ".ckpt"), default=-1)


def confirm(folder: Path, saved: Saved) -> None:
    """Make a save the folder's latest, once every shard has it. Other unconfirmed ones will never be whole."""
    for other, file in list_shards(folder).items():
        with contextlib.suppress(FileNotFoundError):  # another rank is doing the same
            if file.suffix == _UNCONFIRMED:
                file.rename(file.with_suffix(".ckpt")) if other == saved else file.unlink()
    _keep_latest(folder)


def _keep_latest(folder: Path) -> None:
    sync_folder(folder)
    for suffix in ".ckpt", _UNCONFIRMED:
        for _, file in sorted(list_files(folder, suffix).items())[:-_KEPT]:
            file.unlink(missing_ok=True)


def _entries(folder: Path) -> Iterator[tuple[int, Path]]:
    return ((int(match[1]), folder / name) for name in os.listdir(folder) if (match := _NAME.fullmatch(name)))


def read(file: Path) -> tuple[Label, Any]:
    with open(file, "rb") as stream:
        is_whole = False
        try:
            label, length = _read_header(stream)
            _verify_checksum(stream, _HEADER.size + length)
            is_whole = True  # so an error is this process's, such as a missing library, and the file is worth keeping
            return label, states.unpack(_Payload(stream, length))
        except (OSError, ValueError) as error:
            advice = "" if is_whole else _advise_earlier(file)
            message = f"the checkpoint {file} cannot be used: {printable(str(error))}.{advice}"
            raise CheckpointError(message, str(file)) from error


def _advise_earlier(file: Path) -> str:
    named = _NAME.fullmatch(file.name)
    earlier = {step: each for step, each in list_files(file.parent).items() if named and step < int(named[1])}
    return f" Move it out of the folder to use {earlier[max(earlier)].name} instead." if earlier else ""


def _read_header(stream: BinaryIO) -> tuple[Label, int]:
    """Return a file's label and its payload's length. Raises `ValueError` unless the header fits the file."""
    header, size = stream.read(_HEADER.size), os.fstat(stream.fileno()).st_size
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise ValueError("it is damaged, or was not written by aiocoll")
    if len(header) < _HEADER.size:
        raise ValueError(f"it is cut off after {size} bytes")
    _, version, flags, step, digest, length, save = _HEADER.unpack(header)
    if version != FORMAT_VERSION:
        raise ValueError(f"it is damaged, or is in format {version}, which needs a later release of aiocoll")
    if size != (expected := _HEADER.size + length + _CHECKSUM_BYTES):
        raise ValueError(f"it is {'cut off' if size < expected else 'damaged'}: it has {size} of {expected} bytes")
    return Label(step, digest, bool(flags & _ENDED), save), length


def _verify_checksum(stream: BinaryIO, length: int) -> None:
    checksum = xxhash.xxh3_64()
    stream.seek(0)
    for start in range(0, length, _CHUNK):
        checksum.update(stream.read(min(_CHUNK, length - start)))
    if stream.read() != checksum.digest():
        raise ValueError("it is damaged: its checksum is wrong")


class _Payload:
    """Gives each array memory of its own, so that a small one does not keep the whole file's."""

    def __init__(self, stream: BinaryIO, length: int) -> None:
        self._stream, self._length, self._taken = stream, length, 0

    def take(self, offset: int, size: int, /) -> Any:
        if not self._taken <= offset <= offset + size <= self._length:
            raise ValueError("an array lies outside its place")
        self._taken, part = offset + size, np.empty(size, np.uint8).data
        self._stream.seek(_HEADER.size + offset)
        if self._stream.readinto(part) != size:  # type: ignore[attr-defined]
            raise ValueError("it was cut off while it was read")
        return part


class LaterStepError(Exception):
    """The folder holds a later step than the one that was to be saved."""


class Claim(enum.Enum):
    WON = enum.auto()
    LOST = enum.auto()  # to another rank, which is writing
    NEEDLESS = enum.auto()  # the file is there


class Writer:
    """One attempt to put a step in a folder. Of the ranks that share the folder and the `attempt`, one writes.

    A rank that is `alone` cannot ask the others how they fared, and so waits for a file that another is writing.
    """

    def __init__(self, folder: Path, label: Label, attempt: str, alone: bool) -> None:
        self._folder, self._label, self._alone = folder, label, alone
        self._file = folder / f"step-{label.step:09}{_UNCONFIRMED if label.save else '.ckpt'}"
        self._partial = self._file.with_suffix(f".{attempt}.partial")
        self._owns = self._released = False

    def claim(self) -> Claim:
        while not self._is_saved():
            try:
                self._partial.touch(exist_ok=False)
            except FileExistsError:
                if not self._alone:
                    return Claim.LOST
                self._await_other_writer()
            else:
                self._owns = True
                if self._released:
                    self.release()
                # Another rank may have finished just before.
                return Claim.NEEDLESS if self._is_saved() else Claim.WON
        return Claim.NEEDLESS

    def write(self, packed: states.Packed, pins: Pins) -> None:
        """Write the claimed file. It holds the `pins` of the state's memory, since it may outlive its caller's wait."""
        self._remove_leftovers()
        try:
            with open(self._partial, "r+b", buffering=0) as stream:
                if not self._stream_out(stream, packed):
                    return
                os.fsync(stream.fileno())
            os.rename(self._partial, self._file)
        except FileNotFoundError:  # as when ranks that step alone all leave, and the furthest takes it for a leftover
            if (latest := max((step for step, _ in _entries(self._folder)), default=-1)) > self._label.step:
                raise LaterStepError(f"step {latest}, which is later, is being saved") from None
            raise
        self._owns = False
        _keep_latest(self._folder)

    def release(self) -> None:
        """Give up the claim and drop a partial file. Call it, from any thread, before the state may change."""
        self._released = True
        if self._owns:
            self._owns = False
            with contextlib.suppress(OSError):
                self._partial.unlink()

    def _is_saved(self) -> bool:
        self._folder.mkdir(parents=True, exist_ok=True)
        if (latest := max(list_files(self._folder), default=-1)) > self._label.step:
            raise LaterStepError(f"it holds step {latest}, which is later")
        for file in {self._file, self._file.with_suffix(".ckpt")}:
            with contextlib.suppress(FileNotFoundError, ValueError), open(file, "rb") as stream:
                label, _ = _read_header(stream)
                # A rank that is alone may have been left out by ranks that have since saved a later point of this step.
                if self._alone or label._replace(ended=self._label.ended) == self._label:
                    return True
        return False

    def _await_other_writer(self) -> None:
        size, grown = -1, time.monotonic()
        with contextlib.suppress(FileNotFoundError):
            while time.monotonic() < grown + _STALLED:
                if size != (size := self._partial.stat().st_size):
                    grown = time.monotonic()
                time.sleep(_POLL_INTERVAL)
            self._partial = self._file.with_suffix(f".{os.urandom(8).hex()}.partial")  # that rank may yet wake

    def _remove_leftovers(self) -> None:
        """Remove the partial files of savers that died, which may be what fills the disk."""
        for step, file in _entries(self._folder):
            # A rank that is alone may have been left out by ranks that are saving this very step.
            if file.suffix == ".partial" and file != self._partial and step <= self._label.step - self._alone:
                file.unlink(missing_ok=True)

    def _stream_out(self, stream: BinaryIO, packed: states.Packed) -> bool:
        length = packed.nbytes
        step, digest, ended, save = self._label
        header = _HEADER.pack(_MAGIC, FORMAT_VERSION, _ENDED * ended, step, digest, length, save)
        checksum, written, flushed = xxhash.xxh3_64(), 0, 0
        for chunk in _chunks([header, *packed.pieces]):
            if self._released:
                return False
            checksum.update(chunk)
            _write_all(stream, chunk)
            if (written := written + len(chunk)) - flushed >= _FLUSH_EVERY:
                # Has the disk start on the new pages while the rest is copied, and frees those that it has written.
                os.posix_fadvise(stream.fileno(), 0, written, os.POSIX_FADV_DONTNEED)
                flushed = written
        _write_all(stream, memoryview(checksum.digest()))
        return True


def _chunks(pieces: list[Any]) -> Iterator[memoryview]:
    """Yield the pieces in copied chunks, so that the checksum is of what is written even if the state changes."""
    chunk, filled = np.empty(_CHUNK, np.uint8), 0
    for piece in pieces:
        data = np.frombuffer(states.bytes_of(piece), np.uint8)
        while len(data):
            part, data = data[: _CHUNK - filled], data[_CHUNK - filled :]
            chunk[filled : filled + len(part)] = part
            if (filled := filled + len(part)) == _CHUNK:
                yield chunk.data
                filled = 0
    yield chunk[:filled].data


def _write_all(stream: BinaryIO, data: memoryview) -> None:
    while data:
        data = data[stream.write(data) :]


def sync_folder(folder: Path) -> None:
    """Make the names in it survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
