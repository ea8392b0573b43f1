"""What /metrics says of the engine."""

from collections.abc import Iterator
from contextlib import suppress

import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from engine.server.core.messages import SchedulerStats

_SECONDS = [round(step * 10.0**power, 6) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)] + [1000, 4000]


class Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def gauge(name: str, about: str) -> Gauge:
            return Gauge(f"engine_{name}", about, registry=registry)

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"engine_{name}", about, labels, registry=registry)

        def seconds(name: str, about: str) -> Histogram:
            return Histogram(f"engine_{name}_seconds", about, buckets=_SECONDS, registry=registry)

        self._running = gauge("num_requests_running", "Sequences in the batch")
        self._waiting = gauge("num_requests_waiting", "Sequences that wait for a slot or for pages")
        self._pages = gauge("kv_cache_pages", "Pages in the pool")
        self._usage = gauge("kv_cache_usage_ratio", "The share of the pages that sequences hold")
        self._preemptions = counter("num_preemptions", "Sequences that had to give up their pages")
        self._steps = counter("steps", "Runs of the model, each over one batch")
        self._draft_rounds = counter("spec_decode_num_drafts", "Times that a sequence went into a step with drafts")
        self._drafted = counter("spec_decode_num_draft_tokens", "Drafted tokens")
        self._accepted = counter("spec_decode_num_accepted_tokens", "Drafted tokens that were right")
        self._transfers = counter("kv_transfers", "Prompts whose KV was sent or received, by outcome", "outcome")
        self._moved_tokens = counter("kv_transfer_tokens", "Tokens whose KV was sent or received")
        self._moved_bytes = counter("kv_transfer_bytes", "Bytes of that KV")
        self._shown = SchedulerStats(0, 0, 0, 0, 0, 0)
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached or not")
        self.cached_tokens = counter("prefix_cache_hits", "Prompt tokens that the prefix cache gave")
        self.generation_tokens = counter("generation_tokens", "Output tokens")
        self.finished = counter("sequences_finished", "By reason: stop, length or abort", "reason")
        self.time_to_first_token = seconds("time_to_first_token", "From a request's arrival, for each choice")
        self.time_per_token = seconds("time_per_output_token", "For each token after a choice's first")
        self.request_time = seconds("e2e_request_latency", "From a request's arrival to its last token")
        for reason in "stop", "length", "abort":  # a series that began at 1 would hide its first event from rate()
            self.finished.labels(reason)
        self.processes = [psutil.Process()]
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        """Prometheus's own `process_` metrics are of the HTTP process, which neither holds nor runs the model."""
        resident = seconds = 0.0
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                resident += process.memory_info().rss
                seconds += sum(process.cpu_times()[:2])
        yield GaugeMetricFamily("engine_resident_memory_bytes", "Of all the server's processes", resident)
        yield CounterMetricFamily("engine_cpu_seconds", "Of all the server's processes", seconds)

    def show(self, load: SchedulerStats) -> None:
        self._running.set(load.running)
        self._waiting.set(load.waiting)
        self._pages.set(load.pages)
        self._usage.set(load.held_pages / load.pages)
        self._preemptions.inc(load.preemptions - self._shown.preemptions)
        self._steps.inc(load.steps - self._shown.steps)
        self._draft_rounds.inc(load.draft_rounds - self._shown.draft_rounds)
        self._drafted.inc(load.drafted - self._shown.drafted)
        self._accepted.inc(load.accepted - self._shown.accepted)
        if (now := load.transfer_stats) != (before := self._shown.transfer_stats):
            self._transfers.labels("done").inc(now.transfers - before.transfers)
            self._transfers.labels("failed").inc(now.failures - before.failures)
            self._moved_tokens.inc(now.tokens - before.tokens)
            self._moved_bytes.inc(now.bytes - before.bytes)
            self.prompt_tokens.inc(now.prompt_tokens - before.prompt_tokens)
            self.cached_tokens.inc(now.cached_tokens - before.cached_tokens)
        self._shown = load
