"""The user's own token: a secret in their home, which is made when it is first needed."""

import contextlib
import os
import secrets
import shlex
import stat
import tempfile
from pathlib import Path

from ..errors import AuthError
from .sockets import is_shortage

MAX_TOKEN = 4096  # bytes
_OR_ELSE = "or give every process the same AIOCOLL_TOKEN, such as the output of `openssl rand -hex 32`"


class NoHomeError(AuthError):
    """The user has no token, and nowhere to keep one."""


def token_path() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME", "")
    if not os.path.isabs(folder):  # XDG's specification says to ignore a relative one
        folder = os.path.expanduser("~/.config")
    if not os.path.isabs(folder):
        raise NoHomeError(f"this user has no home to keep a token in. Set XDG_CONFIG_HOME, {_OR_ELSE}.")
    return Path(folder, "aiocoll", "token")


def own_token(path: Path) -> str:
    """Read the token, or make it. Processes that race to make it all get the same, on a shared home too."""
    if not os.path.lexists(path):
        try:
            _make(path)
        except OSError as error:
            if is_shortage(error):
                raise
            advice = f"Set XDG_CONFIG_HOME to a folder that this user can write, {_OR_ELSE}."
            raise NoHomeError(f"cannot make this user's token in {path}: {error.strerror}. {advice}") from error
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status, data = os.fstat(file.fileno()), file.read(MAX_TOKEN + 1) or b""
    except OSError as error:
        if is_shortage(error):
            raise
        raise AuthError(f"cannot read this user's token in {path}: {error.strerror}. Mend that, {_OR_ELSE}.") from error
    if status.st_uid not in (os.geteuid(), 0):
        raise AuthError(
            f"the token in {path} belongs to another user (uid {status.st_uid}), who could enter this user's jobs. "
            f"Set HOME or XDG_CONFIG_HOME to a folder of this user's own, {_OR_ELSE}."
        )
    if status.st_mode & 0o077:
        raise AuthError(
            f"other users can read or change the token in {path} (mode {stat.S_IMODE(status.st_mode):04o}), and so "
            f"enter this user's jobs. Delete it to get a new one, or run: chmod 600 {shlex.quote(str(path))}"
        )
    if len(data) > MAX_TOKEN or not (token := os.fsdecode(data).removeprefix("\ufeff").strip()):
        raise AuthError(f"the token in {path} is empty, or longer than {MAX_TOKEN} bytes. Delete it to get a new one.")
    return token


def _make(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".token-") as draft:
        draft.write(f"{secrets.token_hex(32)}\n")
        draft.flush()
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):  # unlike a rename, a link never replaces what another has made
            os.link(draft.name, path)
