"""What a process needs to be let into a job: the token, and which of its connections it encrypts."""

import contextlib
import dataclasses
import functools
import hmac
import socket
from pathlib import Path
from typing import Self

from .. import _engine
from .._base.values import env, switch
from ..errors import AuthError
from .addresses import stays_on_machine
from .token_file import own_token, token_path

HOW_TO_GET_TLS = (
    "Install OpenSSL's headers (libssl-dev on Debian and Ubuntu, openssl-devel on Fedora and RHEL, openssl in conda), "
    "and then build aiocoll again: `pip install --force-reinstall --no-cache-dir`."
)


@dataclasses.dataclass(frozen=True)
class Credentials:
    """The token and the choice of encryption. Only this package reads the token, and Ray's store hands it on."""

    token: str = dataclasses.field(repr=False)
    encrypt: bool | None = None  # None for the connections that leave the machine
    path: Path | None = None  # of the token, if it is the user's own

    def sign(self, message: bytes) -> bytes:
        return hmac.digest(self.token.encode(errors="surrogateescape"), message, "sha256")

    @property
    def fingerprint(self) -> bytes:
        """Shows whether another process has the same token, and reveals no more than a handshake does."""
        return self.sign(b"aiocoll fingerprint")

    def with_token(self, token: str) -> Self:
        return dataclasses.replace(self, token=token, path=None)

    def lent_for(self, purpose: str) -> Self:
        """Return these with a token that may be handed on. The user's may open other jobs, and so never is."""
        return self.with_token(self.sign(f"aiocoll lends to {purpose}".encode()).hex())

    def with_lent_token(self, purpose: str, fingerprint: bytes) -> Self | None:
        """Return these with what the user's own token lends, if there is one and that has this fingerprint."""
        with contextlib.suppress(AuthError, OSError):
            if (path := token_path()).exists():
                lent = self.with_token(own_token(path)).lent_for(purpose)
                return lent if lent.fingerprint == fingerprint else None
        return None

    def wants_tls(self, sock: socket.socket) -> bool:
        """Whether this end insists on TLS. A connection has it if either end does."""
        if sock.family == socket.AF_UNIX:
            return False
        return not stays_on_machine(sock) if self.encrypt is None else self.encrypt

    @functools.cached_property
    def tls_key(self) -> _engine.TlsKey:
        return _engine.TlsKey(self.sign(b"aiocoll TLS key"))

    def how_to_share(self) -> str:
        """Advice for when another process holds another token."""
        if self.path is None:
            return "Give every process the same AIOCOLL_TOKEN or token=."
        return (
            "If that is another user's job, choose another port. If it is yours, on a machine that does not share this "
            f"home, copy {self.path} to the same place there, or give every process the same AIOCOLL_TOKEN."
        )


def find_credentials(token: str | None = None, encrypt: bool | None = None, *, only_given: bool = False) -> Credentials:
    """Find the token: the one given, or else AIOCOLL_TOKEN, or else the user's own. A blank one counts as none.

    With `only_given` it stays blank in place of the user's own, for a launcher to fill in.
    """
    if token is not None and not isinstance(token, str):
        raise TypeError(f"token must be a string, not {type(token).__name__}")
    if encrypt not in (True, False, None):
        raise TypeError(f"encrypt must be True, False or None, not {encrypt!r}")
    variable = switch("AIOCOLL_ENCRYPT")
    setting = variable if variable or encrypt is None else bool(encrypt)
    if setting and not _engine.HAS_TLS:
        asked = "encrypt=True" if encrypt else "AIOCOLL_ENCRYPT"
        raise ValueError(f"{asked} needs OpenSSL, and aiocoll was built without it. {HOW_TO_GET_TLS}")
    if (given := (token or "").strip() or env("AIOCOLL_TOKEN")) or only_given:
        return Credentials(given, setting)
    return Credentials(own_token(path := token_path()), setting, path)
