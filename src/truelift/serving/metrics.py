"""The service's figures, for Prometheus."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from truelift.serving.desk import Desk


class Metrics:
    """Counts are this process's, and the limits are the ledger's."""

    def __init__(self, desk: Desk) -> None:
        self._desk, self._registry, self._budget = desk, CollectorRegistry(), dict[str, Any]()
        buckets = (0.002, 0.005, 0.01, 0.025, 0.1, 0.5, 2)
        self.seconds = Histogram(
            "truelift_request_seconds", "Time to answer.", registry=self._registry, buckets=buckets
        )
        self.refused = Counter("truelift_refused", "Requests refused.", ["status"], registry=self._registry)
        self._registry.register(self)

    def text(self, budget: dict[str, Any]) -> bytes:
        """`budget` is empty where the ledger cannot be reached."""
        self._budget = budget
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        service, budget = self._desk.service, self._budget
        decided = CounterMetricFamily(
            "truelift_decisions", "New decisions. No send has a blank offer.", labels=["offer"]
        )
        for number, offer in enumerate(["", *service.weighing.valuation.offers]):
            decided.add_metric([offer], self._desk.decided[number])
        drift = GaugeMetricFamily(
            "truelift_input_drift", "Population stability index against the log.", labels=["feature"]
        )
        for name, index in service.drift.stability().items():
            drift.add_metric([name], index)
        yield from (
            decided,
            drift,
            GaugeMetricFamily("truelift_ledger_up", "Whether it can be reached.", bool(budget)),
        )
        for total in ("sends", "spend") if budget else ():
            yield GaugeMetricFamily(f"truelift_{total}", "So far.", budget[total])
        for part, name in {"limit": "limit", "used": "limit_used", "price": "limit_price"}.items():
            gauge = GaugeMetricFamily(f"truelift_{name}", f"Each limit's {part}.", labels=["total"])
            for total, limit in budget.get("limits", {}).items():
                gauge.add_metric([total], limit[part])
            yield gauge
