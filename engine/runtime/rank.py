"""One rank: its share of a model, from the config to a loaded backend. With one rank, that is the whole model."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from engine.backends import create_backend
from engine.models import family_of
from engine.program.backend import Backend, Setup
from engine.program.ops import Embed, Program
from engine.program.weights import FP8, StoredDtype, Weights
from engine.runtime.host import usable_cores, usable_memory
from engine.runtime.options import Options
from engine.runtime.sizing import Needs
from engine.spec import CacheLayout, Config, ShardPlan
from engine.spec.model import MAX_LAYERS
from engine.weights.checkpoint import Checkpoint
from engine.weights.kv_scales import WeightsScaledForFp8Cache
from engine.weights.tensors import TensorFiles, fp8_block


@dataclass(frozen=True)
class Blueprint:
    """What a checkpoint's config and the options settle. Making one refuses all that they make impossible."""

    checkpoint: Checkpoint
    config: Config
    options: Options

    def __post_init__(self) -> None:
        fp8_block(self.config)
        self.layout(self.plan(0))

    def untied(self) -> "Blueprint":
        """The same model, with the head that its files hold. transformers prefers that to a tied one too."""
        logging.getLogger("engine").warning(
            "%s sets tie_word_embeddings, but its lm_head.weight differs from its embedding. The stored head is used.",
            self.checkpoint.name,
        )
        return replace(self, config=Config({**self.config.values, "tie_word_embeddings": False}, self.config.source))

    def plan(self, rank: int | None = None) -> ShardPlan:
        """With no rank, of the whole model."""
        spec = family_of(self.config).spec(self.config, mtp=self.options.drafts_by_mtp)
        if rank is None:
            return ShardPlan(spec)
        return ShardPlan(spec, self.options.tensor_parallel_size, rank, self.options.enable_expert_parallel)

    def layout(self, plan: ShardPlan) -> CacheLayout:
        return CacheLayout.of(plan, self.options.kv_dtype, self.options.block_size)

    def program(self, plan: ShardPlan) -> Program:
        return family_of(self.config).record(plan, self.config)

    def setup(self, seat: "Seat", threads: int) -> Setup:
        options, plan = self.options, self.plan(seat.rank)
        return Setup(
            *(self.program(plan), options.budget, options.dtype, options.quantization, threads, self.layout(plan)),
            *(options.max_model_len or plan.model.max_positions, fp8_block(self.config), seat.rank, seat.card),
        )


@dataclass(frozen=True)
class Seat:
    """Where a rank runs."""

    rank: int = 0
    host: str = "127.0.0.1"
    neighbours: int = 1  # ranks on that host, this one included
    card: int = 0  # among those that its process sees


class Rank:
    """`needs`, `fetch` and `load` are called in that order. A RankGroup has them too."""

    def __init__(self, blueprint: Blueprint, seat: Seat) -> None:
        options, self.blueprint, self._seat = blueprint.options, blueprint, seat
        self._plan = blueprint.plan(seat.rank)
        threads = options.threads or max(usable_cores() // seat.neighbours, 1)
        self._setup = blueprint.setup(seat, threads)
        self.program = self._setup.program
        self.backend = create_backend(options.backend, options.device, self._setup)

    def needs(self) -> list[Needs]:
        """At the least: no checkpoint is kept narrower than this supposes."""
        return self._needs(lambda _: FP8 if self._setup.fp8_block else "bfloat16")

    def fetch(self) -> list[Needs]:
        """Downloads and checks the weights."""
        blueprint = self.blueprint
        self._files = TensorFiles(blueprint.checkpoint, self.program.tensors, self._setup.fp8_block)
        if self._seat.rank == 0:
            whole = blueprint.program(blueprint.plan()) if self._plan.expert_parallel else self.program
            self._files.report_unused({tensor.name for tensor in whole.tensors}, self._draft_prefixes())
        return self._needs(self._files.dtype)

    def stored_head_differs(self) -> bool:
        """After `fetch`: whether the config ties the head to the embedding, although the files hold another head."""
        if not self._plan.model.tied_embeddings:
            return False
        embed = next(op for op in self.program.ops if isinstance(op, Embed))
        return self._files.stored_head_differs(embed.table.parts[0])

    def load(self, pages: int, advance: Callable[[float], None]) -> Backend:
        weights: Weights = self._files
        if self.blueprint.options.kv_dtype == "fp8":
            weights = WeightsScaledForFp8Cache(weights, self.program)
        self.backend.load(weights, pages, advance)
        return self.backend

    def weights_digest(self) -> str:
        return self._files.digest()

    def close(self) -> None:
        self.backend.close()

    def _needs(self, stored: StoredDtype) -> list[Needs]:
        backend, device_memory = self.backend, self.backend.device_memory()
        if device_memory is None:
            home, memory = self._seat.host, usable_memory()
        else:
            home = f"{backend.device} of rank {self._seat.rank}"
            memory = int(device_memory * self.blueprint.options.gpu_memory_utilization)
        on_host = device_memory is None
        return [Needs(home, on_host, memory, backend.weight_bytes(stored), backend.buffer_bytes, self._setup.layout)]

    def _draft_prefixes(self) -> tuple[str, ...]:
        """Of the tensors of a checkpoint's MTP layers."""
        first = len(self._plan.model.layers) - self._plan.model.has_mtp
        count = self.blueprint.config.integer("num_nextn_predict_layers", 0, least=0, most=MAX_LAYERS)
        return "model.mtp_", *(f"model.layers.{layer}." for layer in range(first, first + count))
