"""The engine's series in /metrics. docs/serving.md lists them."""

from collections.abc import Iterator
from contextlib import suppress

import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from engine.kv_transfer.messages import TransferStats
from engine.server.core.messages import SchedulerStats


def _latency_buckets() -> list[float]:
    """Returns five bucket bounds for each power of ten from a millisecond on, and two more for very long requests."""
    bounds = []
    for exponent in range(-3, 3):
        for mantissa in 1, 1.5, 2.5, 4, 6:
            bounds.append(round(mantissa * 10.0**exponent, 6))
    return [*bounds, 1000, 4000]


class Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def gauge(name: str, description: str) -> Gauge:
            return Gauge(f"engine_{name}", description, registry=registry)

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"engine_{name}", description, labels, registry=registry)

        def histogram(name: str, description: str) -> Histogram:
            return Histogram(f"engine_{name}_seconds", description, buckets=_latency_buckets(), registry=registry)

        # These come from the engine core's statistics, through `record`.
        self._running = gauge("num_requests_running", "Sequences in the running batch")
        self._waiting = gauge("num_requests_waiting", "Sequences that wait for a place in the batch or for KV pages")
        self._pages = gauge("kv_cache_pages", "Pages in the KV cache")
        self._kv_cache_usage = gauge("kv_cache_usage_ratio", "The share of the KV pages that sequences hold")
        self._preemptions = counter("num_preemptions", "Sequences that had to give up their KV pages")
        self._steps = counter("steps", "Runs of the model, each over one batch")
        self._draft_rounds = counter("spec_decode_num_drafts", "Times that a sequence entered a step with draft tokens")
        self._draft_tokens = counter("spec_decode_num_draft_tokens", "Draft tokens that were proposed")
        self._accepted_draft_tokens = counter("spec_decode_num_accepted_tokens", "Draft tokens that were accepted")
        self._transfers = counter("kv_transfers", "Prompts whose KV was sent or received, by outcome", "outcome")
        self._transfer_tokens = counter("kv_transfer_tokens", "Tokens whose KV was sent or received")
        self._transfer_bytes = counter("kv_transfer_bytes", "Bytes of KV that were sent or received")
        self._previous_stats = SchedulerStats()

        # These are updated as each request's output arrives.
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached or not")
        self.cached_tokens = counter("prefix_cache_hits", "Prompt tokens that were found in the prefix cache")
        self.generation_tokens = counter("generation_tokens", "Output tokens")
        self.finished = counter("sequences_finished", "Finished sequences, by reason: stop, length or abort", "reason")
        self.time_to_first_token = histogram(
            "time_to_first_token", "From a request's arrival to a choice's first token"
        )
        self.time_per_token = histogram("time_per_output_token", "The time for each token after a choice's first")
        self.request_time = histogram("e2e_request_latency", "From a request's arrival to its last token")
        for reason in "stop", "length", "abort":  # a series that began at 1 would hide its first event from rate()
            self.finished.labels(reason)

        self.processes = [psutil.Process()]  # the engine core and its ranks are added once the model is loaded
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        """Yields the memory and processor time of all of the server's processes.

        Prometheus's own `process_` metrics cover only the API server's process, which neither holds nor runs the model.
        """
        resident_bytes = 0.0
        cpu_seconds = 0.0
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                resident_bytes += process.memory_info().rss
                cpu_times = process.cpu_times()
                cpu_seconds += cpu_times.user + cpu_times.system
        yield GaugeMetricFamily("engine_resident_memory_bytes", "Memory of all the server's processes", resident_bytes)
        yield CounterMetricFamily("engine_cpu_seconds", "Processor time of all the server's processes", cpu_seconds)

    def record(self, stats: SchedulerStats) -> None:
        """Takes the engine core's latest statistics. Its counts are totals, so each counter gains the difference."""
        previous = self._previous_stats
        self._previous_stats = stats
        self._running.set(stats.running)
        self._waiting.set(stats.waiting)
        self._pages.set(stats.pages)
        self._kv_cache_usage.set(stats.held_pages / stats.pages)
        self._preemptions.inc(stats.preemptions - previous.preemptions)
        self._steps.inc(stats.steps - previous.steps)
        self._draft_rounds.inc(stats.draft_rounds - previous.draft_rounds)
        self._draft_tokens.inc(stats.draft_tokens - previous.draft_tokens)
        self._accepted_draft_tokens.inc(stats.accepted_draft_tokens - previous.accepted_draft_tokens)
        if stats.transfer_stats != previous.transfer_stats:
            self._record_transfers(stats.transfer_stats, previous.transfer_stats)

    def _record_transfers(self, stats: TransferStats, previous: TransferStats) -> None:
        self._transfers.labels("done").inc(stats.transfers - previous.transfers)
        self._transfers.labels("failed").inc(stats.failures - previous.failures)
        self._transfer_tokens.inc(stats.tokens - previous.tokens)
        self._transfer_bytes.inc(stats.bytes - previous.bytes)
        # A prefill node gets its prompts from decode nodes and not over HTTP, so they are counted here.
        self.prompt_tokens.inc(stats.prompt_tokens - previous.prompt_tokens)
        self.cached_tokens.inc(stats.cached_tokens - previous.cached_tokens)
