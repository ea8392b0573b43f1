"""The engine's series in /metrics. docs/serving.md lists them."""

from collections.abc import Iterator
from contextlib import suppress

import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from engine.frontend.outputs import CompletionStats
from engine.kv_transfer.messages import TransferStats
from engine.server.core.messages import SchedulerStats


def _latency_buckets() -> list[float]:
    """Returns five bucket bounds for each power of ten from a millisecond on, and two more for very long requests."""
    bounds = []
    for exponent in range(-3, 3):
        for mantissa in 1, 1.5, 2.5, 4, 6:
            bounds.append(round(mantissa * 10.0**exponent, 6))
    return [*bounds, 1000, 4000]


def _token_buckets() -> list[int]:
    return [mantissa * 10**exponent for exponent in range(6) for mantissa in (1, 2, 5)]


class Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def gauge(name: str, description: str) -> Gauge:
            return Gauge(f"engine_{name}", description, registry=registry)

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"engine_{name}", description, labels, registry=registry)

        def histogram(name: str, description: str) -> Histogram:
            return Histogram(f"engine_{name}_seconds", description, buckets=_latency_buckets(), registry=registry)

        def token_histogram(name: str, description: str) -> Histogram:
            return Histogram(f"engine_{name}_tokens", description, buckets=_token_buckets(), registry=registry)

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
        self.most_output_tokens = token_histogram("request_max_num_generation", "A request's longest output")

        # These are updated as each sequence finishes, through `record_completion`.
        self._queue_time = histogram("request_queue_time", "The time that a sequence waited before it first ran")
        self._prefill_time = histogram("request_prefill_time", "From when a sequence first ran to its first token")
        self._decode_time = histogram("request_decode_time", "From a sequence's first token to its last")
        self._inference_time = histogram("request_inference_time", "The prefill time and the decode time together")
        self._mean_token_time = histogram("request_time_per_output_token", "The decode time for each token in it")
        self._prompt_length = token_histogram("request_prompt", "The length of a sequence's prompt")
        self._output_length = token_histogram("request_generation", "The length of a sequence's output")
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

    def record_completion(self, stats: CompletionStats, num_prompt_tokens: int) -> None:
        self._queue_time.observe(stats.queue_seconds)
        self._prefill_time.observe(stats.prefill_seconds)
        self._decode_time.observe(stats.decode_seconds)
        self._inference_time.observe(stats.prefill_seconds + stats.decode_seconds)
        if stats.num_output_tokens > 1:
            self._mean_token_time.observe(stats.decode_seconds / (stats.num_output_tokens - 1))
        self._prompt_length.observe(num_prompt_tokens)
        self._output_length.observe(stats.num_output_tokens)

    def _record_transfers(self, stats: TransferStats, previous: TransferStats) -> None:
        self._transfers.labels("done").inc(stats.transfers - previous.transfers)
        self._transfers.labels("failed").inc(stats.failures - previous.failures)
        self._transfer_tokens.inc(stats.tokens - previous.tokens)
        self._transfer_bytes.inc(stats.bytes - previous.bytes)
        # A prefill node gets its prompts from decode nodes and not over HTTP, so they are counted here.
        self.prompt_tokens.inc(stats.prompt_tokens - previous.prompt_tokens)
        self.cached_tokens.inc(stats.cached_tokens - previous.cached_tokens)
