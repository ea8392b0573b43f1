"""The workers' Prometheus metrics. `/metrics` needs no secret, so none of them names a repository."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram


class WorkerMetrics:
    def __init__(self, queue_length: Callable[[], int]) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        self.refreshes = Counter("checks_refreshes", "Pull request refreshes, by result", ["result"], registry=registry)
        """The result is `done`, `refused` (GitHub refused a write), `failed` or `fault` (a bug in the bot)."""
        self.writes = Counter("checks_writes", "Writes to GitHub", registry=registry)
        self.refresh_seconds = Histogram("checks_refresh_seconds", "Duration of one refresh", registry=registry)
        self.last_sweep = Gauge(
            "checks_last_sweep_timestamp_seconds", "When all open pull requests were last queued", registry=registry
        )
        backlog = Gauge("checks_backlog", "Refreshes that are waiting or in progress", registry=registry)
        backlog.set_function(queue_length)
