"""Ray's tensor transport. It is one-sided: a receiver fetches, and a thread of the holder's answers."""

import concurrent.futures
import contextlib
import dataclasses
import importlib
import secrets
import threading
from typing import Any

from ray.experimental import register_tensor_transport
from ray.experimental.rdt.tensor_transport_manager import (
    CommunicatorMetadata,
    FetchRequest,
    TensorTransportManager,
    TensorTransportMetadata,
)

from .._rendezvous.ray.caller import find_ray_caller
from ..errors import Error
from .exchange import Exchange, Holder

NAME = "AIOCOLL"


@dataclasses.dataclass
class ObjectMetadata(TensorTransportMetadata):  # type: ignore[misc]
    tensor_meta: list[Any]
    tensor_device: str | None = None
    holder: Holder | None = None  # None if the object has no tensors


@dataclasses.dataclass
class TransferMetadata(CommunicatorMetadata):  # type: ignore[misc]
    id: str


@dataclasses.dataclass
class Fetch(FetchRequest):  # type: ignore[misc]
    """A transfer under way, whose `tensors` are the buffers to fill, if any. Ray gives it up by dropping it."""

    obj_id: str
    tensors: list[Any]
    future: concurrent.futures.Future[list[Any]]

    def __del__(self) -> None:
        self.future.cancel()


class TensorTransport(TensorTransportManager):  # type: ignore[misc]
    """Ray makes one in each process, and calls it from several threads."""

    def __init__(self) -> None:
        self._exchange: Exchange | None = None
        self._connection: str | None = None  # to Ray, which a driver may shut down and make anew
        self._opening = threading.Lock()
        # For each transfer, a future that is done once Ray has aborted it. That may be before it starts.
        self._aborts: dict[str, concurrent.futures.Future[Any]] = {}

    def tensor_transport_backend(self) -> str:
        return NAME

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        return True

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> ObjectMetadata:
        if not rdt_object:
            return ObjectMetadata([])
        if elsewhere := [tensor.device for tensor in rdt_object if tensor.device.type != "cpu"]:
            raise ValueError(f"the aiocoll transport takes tensors on the CPU, not on {elsewhere[0]}")
        holder = self._open().offer(obj_id, rdt_object)
        return ObjectMetadata([(tensor.shape, tensor.dtype) for tensor in rdt_object], "cpu", holder)

    def garbage_collect(self, obj_id: str, tensor_transport_meta: ObjectMetadata, tensors: list[Any]) -> None:
        if self._exchange:
            self._exchange.withdraw(obj_id)

    def get_communicator_metadata(self, src_actor: Any, dst_actor: Any, backend: str | None = None) -> TransferMetadata:
        return TransferMetadata(secrets.token_hex(8))

    def send_multiple_tensors(self, tensors: list[Any], metadata: ObjectMetadata, transfer: TransferMetadata) -> None:
        raise NotImplementedError("Ray sends nothing through a one-sided transport")

    def recv_multiple_tensors(
        self, obj_id: str, metadata: ObjectMetadata, transfer: TransferMetadata, target_buffers: list[Any] | None = None
    ) -> list[Any]:
        abort = self._aborts.setdefault(transfer.id, concurrent.futures.Future())
        try:
            fetch = self.fetch_multiple_tensors(obj_id, metadata, transfer, target_buffers)
            concurrent.futures.wait([fetch.future, abort], return_when=concurrent.futures.FIRST_COMPLETED)
            if fetch.future.cancel():
                raise Error(f"Ray has aborted the transfer of object {obj_id}, which had taken too long")
            return self.wait_fetch_complete(fetch)
        finally:
            del self._aborts[transfer.id]

    def abort_transport(self, obj_id: str, transfer: TransferMetadata) -> None:
        self._aborts.setdefault(transfer.id, concurrent.futures.Future()).set_result(None)

    def fetch_multiple_tensors(
        self, obj_id: str, metadata: ObjectMetadata, transfer: TransferMetadata, target_buffers: list[Any] | None = None
    ) -> Fetch:
        if metadata.holder:
            return Fetch(obj_id, target_buffers or [], self._open().fetch(obj_id, metadata.holder))
        nothing: concurrent.futures.Future[list[Any]] = concurrent.futures.Future()
        nothing.set_result([])
        return Fetch(obj_id, [], nothing)

    def wait_fetch_complete(self, fetch_request: Fetch, timeout: float = -1) -> list[Any]:
        try:
            received = fetch_request.future.result(None if timeout < 0 else timeout)
        finally:
            fetch_request.future.cancel()
        for buffer, tensor in zip(fetch_request.tensors, received, strict=False):
            buffer.detach().copy_(tensor)
        return fetch_request.tensors or received

    def _open(self) -> Exchange:
        caller = find_ray_caller()
        assert caller is not None
        connection = caller.id if caller.task is None else None
        with self._opening:
            if self._exchange and self._connection != connection:
                earlier, self._exchange = self._exchange, None
                earlier.close()
            if self._exchange is None:
                self._exchange, self._connection = Exchange(caller.actor), connection
            return self._exchange


def register() -> None:
    """Register the transport, unless torch is missing or that is done: Ray passes a driver's on to its actors."""
    with contextlib.suppress(ImportError, ValueError):
        register_tensor_transport(NAME, ["cpu"], TensorTransport, importlib.import_module("torch").Tensor)
