"""`aiocoll status --prometheus`: one target for all of a store's members, which come and go."""

import signal
import threading
from collections.abc import Iterator

import uvloop

from ..._diagnostics.metrics import CollectorRegistry, MemberCollector, Reading, start_http_server
from ..._net.addresses import show
from ...errors import Error
from .observer import Observer


def serve(observer: Observer, host: str, port: int) -> int:
    lock = threading.Lock()

    def read() -> Iterator[Reading]:
        with lock:
            report = uvloop.run(observer.look())
        for each in *report.jobs, *report.pools:
            for member in each.members:
                yield Reading(each.store, each.name, each.weights, member.id, member.host, member.role, member.stats)

    (registry := CollectorRegistry()).register(MemberCollector(read))
    try:
        start_http_server(port, host, registry)
    except OSError as error:
        raise Error(f"cannot serve at {show(host, port)}: {error.strerror}") from None
    print(f"Serving http://{show(host, port)}/metrics", flush=True)
    while True:
        signal.pause()
