"""`aiocoll status --prometheus`: one target for all of a store's members, which come and go."""

import signal
import sys
import threading
from collections.abc import Iterator

import uvloop

from ..._diagnostics.metrics import CollectorRegistry, Gauge, MemberCollector, Reading, start_http_server
from ..._net.addresses import show
from ...errors import Error
from .observer import Observer


def serve(observer: Observer, host: str, port: int) -> int:
    lock, registry, said = threading.Lock(), CollectorRegistry(), set[str]()

    def read() -> Iterator[Reading]:
        with lock:
            report = uvloop.run(observer.look())
            errors.set(len(report.errors))
            for error in set(report.errors) - said:
                print(f"aiocoll status: {error}", file=sys.stderr)
            said.clear()
            said.update(report.errors)
        for each in *report.jobs, *report.pools:
            for member in each.members:
                yield Reading(each.store, each.name, each.weights, member.id, member.host, member.role, member.stats)

    registry.register(MemberCollector(read))
    errors = Gauge("aiocoll_stores_unreachable", "Stores that could not be found or asked", registry=registry)
    try:
        start_http_server(port, host, registry)
    except OSError as error:
        raise Error(f"cannot serve at {show(host, port)}: {error.strerror}") from None
    print(f"Serving http://{show(host, port)}/metrics", flush=True)
    while True:
        signal.pause()
