"""A connection that is plain until `start_tls`, and is used as a socket either way."""

import socket
from typing import Any

from .._engine import Tls, TlsKey


class Stream(socket.socket):
    """A socket that may carry TLS.

    Only `send` and `recv` pass through TLS. After `BlockingIOError`, `send` must be given the same bytes again.
    """

    tls: Tls | None = None

    def start_tls(self, key: TlsKey, *, dials: bool) -> Tls:
        self.tls = key.start(self.fileno(), dials)
        return self.tls

    def send(self, data: Any, flags: int = 0, /) -> int:
        return self.tls.send(data) if self.tls else super().send(data, flags)

    def recv(self, most: int, flags: int = 0, /) -> bytes:
        return self.tls.recv(most) if self.tls else super().recv(most, flags)

    def close(self) -> None:
        self.tls = None  # it knows the descriptor only by its number, which the next file may get
        super().close()
