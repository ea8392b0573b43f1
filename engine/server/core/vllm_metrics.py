"""Repeats the engine's series under vLLM's names and labels, for dashboards and autoscalers that were made for vLLM."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry
from prometheus_client.core import Metric

_SAME_NAMES = (
    "e2e_request_latency_seconds",
    "generation_tokens",
    "num_preemptions",
    "num_requests_running",
    "num_requests_waiting",
    "prefix_cache_hits",
    "request_decode_time_seconds",
    "request_generation_tokens",
    "request_inference_time_seconds",
    "request_max_num_generation_tokens",
    "request_prefill_time_seconds",
    "request_prompt_tokens",
    "request_queue_time_seconds",
    "request_time_per_output_token_seconds",
    "spec_decode_num_accepted_tokens",
    "spec_decode_num_draft_tokens",
    "spec_decode_num_drafts",
    "time_to_first_token_seconds",
)
# For each of the engine's metrics, vLLM's names for it. Neither has its prefix here.
_VLLM_NAMES = {
    **{name: (name,) for name in _SAME_NAMES},
    "kv_cache_usage_ratio": ("kv_cache_usage_perc",),
    "prompt_tokens": ("prompt_tokens", "prefix_cache_queries"),
    "sequences_finished": ("request_success",),
    "time_per_output_token_seconds": ("inter_token_latency_seconds",),
}
_VLLM_LABELS = {"reason": "finished_reason"}


class MetricsWithVllmNames:
    """A collector of the metrics in a registry, and of their copies. The copies cost nothing until a scrape."""

    def __init__(self, engine_registry: CollectorRegistry, model_name: str) -> None:
        self._engine_registry = engine_registry
        self._model_name = model_name

    def collect(self) -> Iterator[Metric]:
        for metric in self._engine_registry.collect():
            yield metric
            for name in _VLLM_NAMES.get(metric.name.removeprefix("engine_"), ()):
                yield self._copy(metric, f"vllm:{name}")

    def _copy(self, metric: Metric, name: str) -> Metric:
        copy = Metric(name, metric.documentation, metric.type)
        for sample in metric.samples:
            labels = {_VLLM_LABELS.get(label, label): value for label, value in sample.labels.items()}
            suffix = sample.name.removeprefix(metric.name)  # such as _total or _bucket
            copy.add_sample(name + suffix, {"model_name": self._model_name, **labels}, sample.value)
        return copy
