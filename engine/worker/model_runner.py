"""One rank: its share of a model, from the config to a loaded backend. With one rank, that is the whole model."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from engine.backends import create_backend
from engine.config import CacheGroup, CacheLayout, JsonConfig, ShardPlan
from engine.config.engine_args import EngineArgs
from engine.models import family_of
from engine.program.backend import Backend, BackendConfig
from engine.program.ops import Embed, Program
from engine.program.weights import FP8, StoredDtype, Weights
from engine.weights.checkpoint import Checkpoint
from engine.weights.kv_scales import WeightsScaledForFp8Cache
from engine.weights.tensors import TensorFiles, fp8_block
from engine.worker.host import usable_cores, usable_memory
from engine.worker.sizing import MemoryRequirement


@dataclass(frozen=True)
class EngineConfig:
    """What a checkpoint's config and the options settle. Making one refuses all that they make impossible."""

    checkpoint: Checkpoint
    config: JsonConfig
    options: EngineArgs

    def __post_init__(self) -> None:
        fp8_block(self.config)
        self.layout(self.plan(0))

    def untied(self) -> "EngineConfig":
        """The same model, with the head that its files hold. transformers prefers that to a tied one too."""
        logging.getLogger("engine").warning(
            "%s sets tie_word_embeddings, but its lm_head.weight differs from its embedding. The stored head is used.",
            self.checkpoint.name,
        )
        return replace(
            self, config=JsonConfig({**self.config.values, "tie_word_embeddings": False}, self.config.source)
        )

    def plan(self, rank: int | None = None) -> ShardPlan:
        """With no rank, of the whole model."""
        spec = family_of(self.config).model_config(self.config, with_mtp=self.options.drafts_by_mtp)
        if rank is None:
            return ShardPlan(spec)
        return ShardPlan(spec, self.options.tensor_parallel_size, rank, self.options.enable_expert_parallel)

    def layout(self, plan: ShardPlan) -> CacheLayout:
        return CacheLayout.of(plan, self.options.kv_dtype, self.options.block_size)

    def program(self, plan: ShardPlan) -> Program:
        return family_of(self.config).record(plan, self.config)

    def setup(self, placement: "Placement", threads: int) -> BackendConfig:
        options, plan = self.options, self.plan(placement.rank)
        return BackendConfig(
            *(self.program(plan), options.budget, options.dtype, options.quantization, threads, self.layout(plan)),
            *(
                options.max_model_len or plan.model.max_positions,
                fp8_block(self.config),
                placement.rank,
                placement.gpu_index,
            ),
        )


@dataclass(frozen=True)
class Placement:
    """Where a rank runs."""

    rank: int = 0
    host: str = "127.0.0.1"
    ranks_on_host: int = 1  # ranks on that host, this one included
    gpu_index: int = 0  # among those that its process sees


class ModelRunner:
    """`memory_requirements`, `fetch_weights` and `load` are called in that order. A WorkerGroup has them too."""

    def __init__(self, engine_config: EngineConfig, placement: Placement) -> None:
        options, self.engine_config, self._placement = engine_config.options, engine_config, placement
        self._plan = engine_config.plan(placement.rank)
        threads = options.threads or max(usable_cores() // placement.ranks_on_host, 1)
        self._setup = engine_config.setup(placement, threads)
        self.program = self._setup.program
        self.backend = create_backend(options.backend, options.device, self._setup)

    def memory_requirements(self) -> list[MemoryRequirement]:
        """At the least: no checkpoint is kept narrower than this supposes."""
        return self._memory_requirements(lambda _: FP8 if self._setup.fp8_block else "bfloat16")

    def fetch_weights(self) -> list[MemoryRequirement]:
        """Downloads and checks the weights."""
        engine_config = self.engine_config
        self._files = TensorFiles(engine_config.checkpoint, self.program.tensors, self._setup.fp8_block)
        if self._placement.rank == 0:
            whole = engine_config.program(engine_config.plan()) if self._plan.expert_parallel else self.program
            self._files.report_unused(
                {tensor.name for tensor in whole.tensors},
                family_of(engine_config.config).mtp_tensor_prefixes(engine_config.config),
            )
        return self._memory_requirements(self._files.dtype)

    def stored_head_differs(self) -> bool:
        """After `fetch_weights`: whether the config ties the head to the embedding, but the files hold another head."""
        if not self._plan.model.tied_embeddings:
            return False
        embed = next(op for op in self.program.ops if isinstance(op, Embed))
        return self._files.stored_head_differs(embed.table.parts[0])

    def load(self, pool_sizes: Mapping[CacheGroup, int], advance: Callable[[float], None]) -> Backend:
        weights: Weights = self._files
        if self.engine_config.options.kv_dtype == "fp8":
            weights = WeightsScaledForFp8Cache(weights, self.program)
        self.backend.load(weights, pool_sizes, advance)
        return self.backend

    def weights_digest(self) -> str:
        return self._files.digest()

    def close(self) -> None:
        self.backend.close()

    def _memory_requirements(self, stored: StoredDtype) -> list[MemoryRequirement]:
        backend, device_memory = self.backend, self.backend.device_memory()
        if device_memory is None:
            memory_domain, memory = self._placement.host, usable_memory()
        else:
            memory_domain = f"{backend.device} of rank {self._placement.rank}"
            memory = int(device_memory * self.engine_config.options.gpu_memory_utilization)
        on_host = device_memory is None
        return [
            MemoryRequirement(
                memory_domain, on_host, memory, backend.weight_bytes(stored), backend.buffer_bytes, self._setup.layout
            )
        ]
