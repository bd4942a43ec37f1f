"""What Prometheus scrapes. No label comes from a request, so a client can't add series."""

from typing import Any

import prometheus_client as prometheus

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)


class Metrics:
    def __init__(self) -> None:
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "fedweave", "registry": self.registry}
        self.requests = prometheus.Counter(
            "requests", "Prediction requests answered.", ["api", "status"], **ours
        )
        self.under_way = prometheus.Gauge("requests_under_way", "Those not yet answered.", **ours)
        self.seconds = prometheus.Histogram(
            "request_seconds", "Their latency.", ["api"], buckets=_SECONDS, **ours
        )
        self.batch_rows = prometheus.Histogram(
            "batch_rows",
            "Rows in each call of the model.",
            ["signature"],
            buckets=[4**power for power in range(8)],
            **ours,
        )
        self.unusual_cells = prometheus.Counter(
            "unusual_cells",
            "Cells that were missing, an unknown category or outside their usual range.",
            ["input", "kind"],
            **ours,
        )
        self.version = prometheus.Gauge("model_version", "The version being served.", **ours)
        self.failed = prometheus.Gauge("failed_versions", "Newer ones that did not load.", **ours)
