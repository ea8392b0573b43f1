"""Takes one rank from a checkpoint's config to a loaded backend. With a single rank, that is the whole model."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from engine.backends import create_backend
from engine.config import CacheGroup, CacheLayout, JsonConfig, ShardPlan
from engine.config.engine_args import EngineArgs
from engine.config.feature_conflicts import check_features
from engine.config.hf_overrides import apply_overrides
from engine.config.vision import ImageConfig
from engine.models import Family, family_of
from engine.program.backend import Backend, BackendConfig
from engine.program.lora import with_lora
from engine.program.ops import Embed, Program
from engine.program.weights import StoredFormats, WeightSource
from engine.weights.checkpoint import Checkpoint
from engine.weights.kv_scales import WeightsScaledForFp8Cache, check_fp8_cache_is_possible
from engine.weights.loading import narrowest_format, open_weight_files
from engine.weights.quantization import read_quantization_config
from engine.weights.safetensors_files import sample_digest
from engine.weights.sentence_transformers import with_pooling_settings
from engine.weights.source import CheckpointWeights
from engine.worker.host import usable_cores, usable_memory
from engine.worker.sizing import MemoryRequirement
from engine.worker.thread_placement import place_threads
from engine.worker.topology import read_topology


@dataclass(frozen=True)
class Placement:
    """Where a rank runs."""

    rank: int = 0
    host: str = "127.0.0.1"
    ranks_on_host: int = 1  # this rank included
    gpu_index: int = 0  # among the GPUs that the rank's process sees
    local_rank: int = 0  # the rank's index among those on its host


@dataclass(frozen=True)
class EngineConfig:
    """A checkpoint's config together with the engine's options. Creating one refuses a combination that cannot run."""

    checkpoint: Checkpoint
    config: JsonConfig
    options: EngineArgs
    is_vision_tower: bool = False  # whether this describes the checkpoint's vision tower, and not its language model

    def __post_init__(self) -> None:
        read_quantization_config(self.config)
        plan = self.plan(0)
        check_features(plan.model, self.options, has_vision_tower=self.family.vision_tower is not None)
        self.layout(plan)

    @classmethod
    def read(cls, checkpoint: Checkpoint, options: EngineArgs) -> "EngineConfig":
        """Reads the checkpoint's config.json and pooling settings, and applies `hf_overrides` to them."""
        config = with_pooling_settings(checkpoint, checkpoint.config("config.json", required=True))
        if options.hf_overrides:
            values = apply_overrides(config.values, options.hf_overrides)
            config = JsonConfig(values, f"{config.source} with hf_overrides")
        engine_config = cls(checkpoint, config, options)
        model = engine_config.plan().model
        if model.is_encoder:
            return replace(engine_config, options=options.for_encoder(model.max_positions))
        return engine_config

    @property
    def family(self) -> Family:
        family = family_of(self.config)
        return family.vision_tower if self.is_vision_tower and family.vision_tower else family

    def image_config(self) -> ImageConfig | None:
        """Returns None for a model that has no vision tower."""
        if not self.family.vision_tower:
            return None
        return ImageConfig.from_configs(self.config, self.checkpoint.config("preprocessor_config.json", required=True))

    def untied(self) -> "EngineConfig":
        """Returns the same model with the head that its files hold, which transformers also prefers to a tied one."""
        logging.getLogger("engine").warning(
            "%s sets tie_word_embeddings, but its lm_head.weight differs from its embedding. The stored head is used.",
            self.checkpoint.name,
        )
        untied_config = JsonConfig({**self.config.values, "tie_word_embeddings": False}, self.config.source)
        return replace(self, config=untied_config)

    def plan(self, rank: int | None = None) -> ShardPlan:
        """Returns the shard of one rank, or with no `rank` the unsharded model."""
        model = self.family.model_config(self.config, with_mtp=self.options.uses_mtp)
        model = model.for_context_length(self.options.max_model_len)
        if rank is None:
            return ShardPlan(model)
        return ShardPlan(model, self.options.tensor_parallel_size, rank, self.options.enable_expert_parallel)

    def layout(self, plan: ShardPlan) -> CacheLayout:
        return CacheLayout.for_plan(plan, self.options.kv_dtype, self.options.block_size)

    def program(self, plan: ShardPlan) -> Program:
        program = self.family.record(plan, self.config)
        if self.options.kv_dtype == "fp8":
            check_fp8_cache_is_possible(program)
        return with_lora(program) if self.options.enable_lora else program

    def backend_config(self, placement: Placement, threads: int) -> BackendConfig:
        options, plan = self.options, self.plan(placement.rank)
        return BackendConfig(
            program=self.program(plan),
            budget=options.budget,
            dtype=options.dtype,
            quantization=options.quantization,
            threads=threads,
            layout=self.layout(plan),
            max_length=options.max_model_len or plan.model.max_positions,
            rank=placement.rank,
            gpu_index=placement.gpu_index,
            cache_weights=options.enable_weight_cache,
            int8_attention=options.enable_int8_attention,
            thread_placement=place_threads(read_topology(), threads, placement.local_rank, placement.ranks_on_host),
        )


class ModelRunner:
    """Starts one rank. Call `memory_requirements`, `fetch_weights` and `load` in that order, as on a WorkerGroup."""

    def __init__(self, engine_config: EngineConfig, placement: Placement) -> None:
        options = engine_config.options
        self.engine_config = engine_config
        self._placement = placement
        self._plan = engine_config.plan(placement.rank)
        threads = options.threads or max(usable_cores() // placement.ranks_on_host, 1)
        backend_config = engine_config.backend_config(placement, threads)
        self._layout = backend_config.layout
        self.program = backend_config.program
        self.backend = create_backend(options.backend, options.device, backend_config)

    def memory_requirements(self) -> list[MemoryRequirement]:
        """Returns a lower bound from the config alone, by assuming the narrowest format that the weights can have."""
        narrowest = narrowest_format(self.engine_config.checkpoint, self.engine_config.config)
        return self._memory_requirements(lambda _: narrowest)

    def fetch_weights(self) -> list[MemoryRequirement]:
        """Downloads and checks the weights, and returns the exact memory requirements."""
        engine_config = self.engine_config
        names = engine_config.family.names_in_checkpoint(engine_config.config)
        self._files = open_weight_files(engine_config.checkpoint, engine_config.config, names)
        self._source = CheckpointWeights(
            engine_config.checkpoint.name, self._files, engine_config.config, self.program.tensors
        )
        if self._placement.rank == 0:
            # With expert parallelism, this rank's program does not name the other ranks' experts.
            program = engine_config.program(engine_config.plan()) if self._plan.expert_parallel else self.program
            used_names = {tensor.name for tensor in program.tensors}
            self._source.check_unused(used_names, names, is_error=self._files.all_must_be_used)
        return self._memory_requirements(self._source.stored_format)

    def stored_head_differs(self) -> bool:
        """Returns whether the config ties the head to the embedding although the fetched files hold another head."""
        if not self._plan.model.tied_embeddings:
            return False
        embed = next(op for op in self.program.ops if isinstance(op, Embed))
        return self._source.stored_head_differs(embed.table.parts[0])

    def load(self, pool_sizes: Mapping[CacheGroup, int], advance: Callable[[float], None]) -> Backend:
        options = self.engine_config.options
        weights: WeightSource = self._source
        if options.kv_dtype == "fp8":
            weights = WeightsScaledForFp8Cache(weights, self.program)
        self.backend.load(weights, pool_sizes, advance)
        if options.enable_int8_attention and not self.backend.attends_in_int8 and self._placement.rank == 0:
            logging.getLogger("engine").warning(
                "enable_int8_attention has no effect on %s. It needs the cpu backend on an x86 CPU with AVX2, a "
                "float16 KV cache, and bfloat16 or quantised weights. The model must be a decoder without MLA, with a "
                "head size that is a multiple of 32.",
                self.engine_config.checkpoint.name,  # a draft model may differ in this from the main model
            )
        return self.backend

    def weights_digest(self) -> str:
        return sample_digest(self._files.arrays)

    def close(self) -> None:
        self.backend.close()

    def _memory_requirements(self, stored: StoredFormats) -> list[MemoryRequirement]:
        device_memory = self.backend.device_memory()
        if device_memory is None:
            memory_domain, memory = self._placement.host, usable_memory()
        else:
            memory_domain = f"{self.backend.device} of rank {self._placement.rank}"
            memory = int(device_memory * self.engine_config.options.gpu_memory_utilization)
        requirement = MemoryRequirement(
            memory_domain=memory_domain,
            on_host=device_memory is None,
            memory=memory,
            weight_bytes=self.backend.weight_bytes(stored),
            buffer_bytes=self.backend.buffer_bytes,
            layout=self._layout,
        )
        return [requirement]
