"""Gives members' counters to Prometheus's client."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Gauge, start_http_server
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
    from prometheus_client.registry import Collector
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "this needs Prometheus's client: install aiocoll's `prometheus` extra, or `pip install prometheus-client`",
        name=error.name,
    ) from None

__all__ = ["REGISTRY", "CollectorRegistry", "Gauge", "MemberCollector", "Reading", "start_http_server"]

_GAUGES = {"up", "step", "members", "calls_pending"}
_LABELS = "store", "name", "weights", "member", "host", "role"  # Prometheus keeps "job" for itself


class Reading(NamedTuple):
    """One member's labels and counters. It has none of those if it did not answer."""

    store: str
    name: str
    weights: str | None
    member: int
    host: str
    role: str | None
    stats: dict[str, float]


class MemberCollector(Collector):
    def __init__(self, read: Callable[[], Iterable[Reading]]) -> None:
        self._read = read

    def describe(self) -> Iterator[GaugeMetricFamily]:
        """Claim a name, so that a registry refuses a second collector, which would repeat every series."""
        yield GaugeMetricFamily("aiocoll_up", "")

    def collect(self) -> Iterator[CounterMetricFamily | GaugeMetricFamily]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for *labels, stats in self._read():
            for name, value in {"up": float(bool(stats)), **stats}.items():
                if name not in families:
                    kind = GaugeMetricFamily if name in _GAUGES else CounterMetricFamily
                    about = "Whether the member answers" if name == "up" else f"{name} of aiocoll's Job.stats()"
                    families[name] = kind(f"aiocoll_{name}", about, labels=_LABELS)
                families[name].add_metric(["" if each is None else str(each) for each in labels], value)
        yield from families.values()
