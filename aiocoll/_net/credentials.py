"""What a process needs to be let into a job: the token, and whether it encrypts."""

import dataclasses
import functools
import hmac
import os
import tempfile
from typing import IO

from .. import _engine
from .._base.values import is_switched_on


@dataclasses.dataclass(frozen=True)
class Credentials:
    """Others pass it along whole, and only this package reads the token."""

    token: str | None = dataclasses.field(default=None, repr=False)
    encrypt: bool = False
    tolerant: bool = False  # as a listener, it also serves those who encrypt although it does not

    def sign(self, message: bytes) -> bytes:
        return hmac.digest((self.token or "").encode(errors="surrogateescape"), message, "sha256")

    @property
    def offers_tls(self) -> bool:
        return self.encrypt or (self.tolerant and _engine.HAS_TLS)

    @functools.cached_property
    def tls_key(self) -> _engine.TlsKey:
        return _engine.TlsKey(self.sign(b"aiocoll TLS key"))

    @property
    def engines_key(self) -> _engine.TlsKey | None:
        """For the connections that the engine makes and accepts."""
        return self.tls_key if self.encrypt else None

    def share_with_user(self) -> tuple[str, IO[bytes]]:
        """Variables that give a shell command these credentials, on this host and until the file is closed.

        They are fit for a log: the token is in a file with no name, which only this process's user can read.
        """
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        file.write(os.fsencode(self.token or ""))
        token = f"AIOCOLL_TOKEN=$(cat /proc/{os.getpid()}/fd/{file.fileno()})"
        return token + " AIOCOLL_ENCRYPT=1" * self.encrypt, file


def find_credentials(token: str | None = None, encrypt: bool = False, *, default: str = "") -> Credentials:
    """With the token given, or else AIOCOLL_TOKEN, or else the `default`. An empty token is none."""
    if token is not None and not isinstance(token, str):
        raise TypeError(f"token must be a string, not {type(token).__name__}")
    if encrypt not in (True, False, None):
        raise TypeError(f"encrypt must be True or False, not {encrypt!r}")
    secret = os.environ.get("AIOCOLL_TOKEN", "") if token is None else token
    asked = "encrypt=True" if encrypt else None
    if is_switched_on("AIOCOLL_ENCRYPT"):
        asked = asked or "AIOCOLL_ENCRYPT"
    if asked and not secret:
        raise ValueError(
            f"{asked} needs a token, from which the keys come. Give every process the same AIOCOLL_TOKEN or token=, "
            "such as the output of `openssl rand -hex 16`."
        )
    if asked and not _engine.HAS_TLS:
        raise ValueError(
            f"{asked} needs OpenSSL, whose headers were missing when aiocoll was built. Install them (libssl-dev on "
            "Debian and Ubuntu, openssl-devel on Fedora and RHEL, openssl in conda), and then build aiocoll again: "
            "`pip install --force-reinstall --no-cache-dir`."
        )
    return Credentials(secret or default or None, bool(asked))
