"""What `aiocoll run` tells the library in each process that it starts, beyond torchrun's variables."""

import os

import msgspec

VARIABLE = "AIOCOLL_RUN"


class Launch(msgspec.Struct, frozen=True):
    store_host: str
    store_port: int
    master_port: int  # which is left free for the program, and to `init` stands for the store
    round: str
    nodes: int
    job: str
    tag: str  # by which the launcher knows this process

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @property
    def finished_key(self) -> str:
        """Holds a rank that has ended well, and so will not be replaced."""
        return f"aiocoll/finished/{self.round}"


def launch_at(port: int | None = None) -> Launch | None:
    """None under any other launcher, and if the program or an inner launcher has chosen another port."""
    if not (text := os.environ.get(VARIABLE)):
        return None
    try:
        launch = msgspec.json.decode(text, type=Launch)
    except msgspec.DecodeError as error:
        raise ValueError(f"{VARIABLE} is not as this aiocoll's `aiocoll run` sets it: {error}") from None
    return launch if port in (None, launch.master_port, launch.store_port) else None
