"""From a model's name to a running EngineCore. Whatever can be refused is refused before the weights are fetched."""

import logging
import os
import random
from typing import Any

from engine.config import EngineError, JsonConfig, SamplingParams
from engine.config.engine_args import EngineArgs
from engine.config.errors import check_integer
from engine.distributed.worker_group import WorkerGroup
from engine.frontend.chat_template import ChatTemplate, special_tokens
from engine.frontend.input_processor import InputProcessor
from engine.frontend.tokenizer import Tokenizer
from engine.kv_transfer.kv_codec import KVCodec
from engine.program.backend import is_async
from engine.program.cost import cost_doubling_position
from engine.runtime.async_scheduling import AsyncSchedulingEngineCore
from engine.runtime.core import EngineCore
from engine.scheduling.scheduler import Scheduler
from engine.speculative.startup import create_draft_runner, create_speculator
from engine.weights.checkpoint import Checkpoint
from engine.worker.model_runner import EngineConfig, ModelRunner, Placement
from engine.worker.progress import progress_bar
from engine.worker.sizing import MemoryRequirement, PoolSize, format_bytes, pool_bytes, size_pool_for_ranks


def create_engine_core(model: str | os.PathLike[str], options: EngineArgs) -> EngineCore:
    budget = options.budget
    checkpoint = Checkpoint(model, options.revision)
    config, generation = checkpoint.config("config.json", required=True), checkpoint.config("generation_config.json")
    engine_config = EngineConfig(checkpoint, config, options)
    whole = engine_config.plan()
    spec, layout, program = whole.model, engine_config.layout(whole), engine_config.program(whole)

    defaults = _default_params(generation)
    eos_tokens = _eos_tokens(generation if "eos_token_id" in generation else config)
    tokenizer = template = None
    if not options.skip_tokenizer_init:
        tokenizer, template, own_eos = _load_tokenizer(checkpoint)
        eos_tokens |= own_eos

    draft = create_draft_runner(engine_config)
    ranks = _create_runner(engine_config)
    try:
        size_pool_for_ranks(
            options, ranks.memory_requirements() + (draft.memory_requirements() if draft else []), spec.max_positions
        )
        requirements = ranks.fetch_weights()
        if ranks.stored_head_differs():  # only the weights can tell, so the ranks must start again
            ranks.close()
            engine_config = engine_config.untied()
            program, ranks = engine_config.program(engine_config.plan()), _create_runner(engine_config)
            ranks.memory_requirements()
            requirements = ranks.fetch_weights()
        all_requirements = requirements + (draft.fetch_weights() if draft else [])
        if draft and draft.stored_head_differs():
            draft.close()
            draft = ModelRunner(draft.engine_config.untied(), Placement())
            all_requirements = requirements + draft.fetch_weights()
        size = size_pool_for_ranks(options, all_requirements, spec.max_positions)
        _log_memory_plan(options, all_requirements, size, spec.max_positions)
        with progress_bar("Loading weights") as advance:
            backend = ranks.load(size.pages_by_group, advance)
        speculator = create_speculator(engine_config, backend, draft, size.pages_by_group)
        kv_codec = None if options.role == "mixed" else KVCodec(engine_config, backend, ranks.weights_digest(), draft)
    except BaseException:
        ranks.close()
        raise

    scheduler = Scheduler(
        budget,
        layout,
        size.pages_by_group,
        prefix_caching=options.enable_prefix_caching,
        lookahead=int(spec.has_mtp),
        cost_doubling_position=cost_doubling_position(program),
    )
    eos = frozenset(token for token in eos_tokens if 0 <= token < spec.vocab_size)  # no other can ever be drawn
    seeds = random.Random(None if options.seed is None else int(options.seed))
    input_processor = InputProcessor(tokenizer, template, spec.vocab_size, size.max_model_len, eos, defaults, seeds)
    kind = AsyncSchedulingEngineCore if is_async(backend) else EngineCore
    return kind(
        program,
        backend,
        sum(own.weight_bytes for own in requirements),
        scheduler,
        input_processor,
        speculator,
        kv_codec,
    )


def _create_runner(engine_config: EngineConfig) -> ModelRunner | WorkerGroup:
    options = engine_config.options
    alone = options.tensor_parallel_size == 1 and options.distributed_executor_backend == "mp"
    return ModelRunner(engine_config, Placement()) if alone else WorkerGroup(engine_config)


def _log_memory_plan(
    options: EngineArgs, requirements: list[MemoryRequirement], size: PoolSize, max_positions: int
) -> None:
    log, tokens = logging.getLogger("engine"), size.pages * options.block_size
    weights, pool = (
        sum(own.weight_bytes for own in requirements),
        sum(pool_bytes(own.layout, size.pages_by_group) for own in requirements),
    )
    log.info(
        "Loading %s of weights, with a KV pool of %s for %d tokens", format_bytes(weights), format_bytes(pool), tokens
    )
    if size.max_model_len < (options.max_model_len or max_positions):
        log.warning(
            "The KV pool holds %d tokens, so that is the context, and not the model's %d. "
            "Give the pool more memory, or set max_model_len.",
            *(size.max_model_len, max_positions),
        )


def _load_tokenizer(checkpoint: Checkpoint) -> tuple[Tokenizer, ChatTemplate, set[int]]:
    """The tokeniser, the chat template, and the tokeniser's own end token."""
    definition = checkpoint.text("tokenizer.json")
    if definition is None:
        raise EngineError(
            f"{checkpoint.name} has no tokenizer.json; save one with transformers' `save_pretrained`, "
            "or set skip_tokenizer_init and give token ids"
        )
    tokenizer, config = Tokenizer(definition), checkpoint.config("tokenizer_config.json")
    if "eos_token" not in config:  # older checkpoints name their special tokens apart
        config = JsonConfig({**config.values, **checkpoint.config("special_tokens_map.json").values}, config.source)
    eos = tokenizer.token_id(special_tokens(config).get("eos_token", ""))
    return tokenizer, ChatTemplate(config, checkpoint.text("chat_template.jinja")), set() if eos is None else {eos}


def _eos_tokens(config: JsonConfig) -> set[int]:
    value = config.values.get("eos_token_id")
    listed = value if isinstance(value, list) else [value]
    return {check_integer(config.name("eos_token_id"), token, -1) for token in listed if token is not None}


def _default_params(generation: JsonConfig) -> SamplingParams:
    """The checkpoint's advice. As in transformers, it is greedy unless `do_sample` is set."""
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    advice: dict[str, Any] = {name: generation.values[name] for name in names if name in generation}
    if not generation.flag("do_sample"):
        advice["temperature"] = 0.0
    if "max_new_tokens" in generation:
        advice["max_tokens"] = generation.integer("max_new_tokens")
    try:
        return SamplingParams(**advice)
    except EngineError as error:
        raise EngineError(f"{generation.source}: {error}") from None
