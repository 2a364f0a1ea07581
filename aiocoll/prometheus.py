"""This process's counters, for a program that serves Prometheus itself. It needs the `prometheus` extra."""

from collections.abc import Iterator

from ._diagnostics.metrics import REGISTRY, CollectorRegistry, MemberCollector, Reading
from ._net.addresses import show
from ._runtime.runtime import own_runtimes
from ._store.registrations import split_topic

__all__ = ["register"]


def register(registry: CollectorRegistry = REGISTRY) -> None:
    """Have a registry collect the counters of every job and pool that this process is in, now or later.

    Call it once for a registry. The series are those of `aiocoll status --prometheus`.
    """
    registry.register(MemberCollector(_read))


def _read() -> Iterator[Reading]:
    for runtime in own_runtimes():
        if own := runtime.ledger.own:
            store, stats = runtime.job_store, runtime.ledger.stats()
            yield Reading(show(*store.address), *split_topic(store.name), own.id, own.host, own.role, stats)
