"""Starts an EngineCore from a model's name. Everything that can be checked is checked before weights are fetched."""

import logging
import os
import random
from pathlib import Path

from engine.config import EngineError, JsonConfig, ModelConfig
from engine.config.engine_args import EngineArgs
from engine.config.errors import check_integer
from engine.config.generation import default_sampling_params
from engine.frontend.bert_normalizer import with_bert_settings
from engine.frontend.chat_template import ChatTemplate, special_tokens
from engine.frontend.images.prompts import ImagePrompts
from engine.frontend.input_processor import InputProcessor
from engine.frontend.tokenizer import Tokenizer
from engine.kv_transfer.kv_codec import KVCodec
from engine.program.backend import Backend, is_async
from engine.program.cost import cost_doubling_position, efficient_prompt_tokens_on_cpu
from engine.runtime.async_scheduling import AsyncSchedulingEngineCore
from engine.runtime.core import EngineCore
from engine.runtime.image_encoder import ImageEncoder
from engine.runtime.pooling_core import PoolingEngineCore
from engine.runtime.runners import create_runner, fetch_weights
from engine.runtime.tokenizer_preload import load_tokenizer
from engine.scheduling.encoder_scheduler import EncoderScheduler
from engine.scheduling.scheduler import Scheduler
from engine.speculative.startup import create_draft_runner, create_speculator
from engine.weights.checkpoint import Checkpoint
from engine.weights.loading import open_checkpoint
from engine.worker.model_runner import EngineConfig, ModelRunner, Placement
from engine.worker.progress import progress_bar
from engine.worker.sizing import MemoryRequirement, PoolSize, format_bytes, pool_bytes, size_pool_for_ranks


def create_engine_core(model: str | os.PathLike[str], options: EngineArgs) -> EngineCore:
    """Reads the configs and the tokenizer, sizes the KV cache, loads the weights, and assembles the engine core."""
    checkpoint = open_checkpoint(model, options.revision)
    engine_config = EngineConfig.read(checkpoint, options)
    config, options = engine_config.config, engine_config.options
    generation_config = checkpoint.config("generation_config.json")
    unsharded_plan = engine_config.plan()
    model_config = unsharded_plan.model
    layout = engine_config.layout(unsharded_plan)
    program = engine_config.program(unsharded_plan)
    if model_config.pooling and model_config.pooling.mode_is_assumed:
        logging.getLogger("engine").warning(
            "%s has no sentence-transformers settings, so the pooling mode %r is assumed. If the model was trained "
            "with another, its embeddings are wrong: add its modules.json and 1_Pooling/config.json.",
            checkpoint.name,
            model_config.pooling.mode,
        )

    defaults_file = _sampling_defaults_file(options, generation_config)
    default_params = default_sampling_params(defaults_file, options.override_generation_config)
    eos_token_ids = _eos_token_ids(generation_config if "eos_token_id" in generation_config else config)
    tokenizer = None
    chat_template = None
    if not options.skip_tokenizer_init:
        tokenizer, chat_template, tokenizer_eos_id = _load_tokenizer(checkpoint)
        if tokenizer_eos_id is not None:
            eos_token_ids.add(tokenizer_eos_id)

    draft_runner = create_draft_runner(engine_config)
    image_encoder = ImageEncoder.create(engine_config)
    runner = create_runner(engine_config)
    try:
        # A model that cannot fit even by a lower bound is refused here, before anything large is downloaded.
        lower_bounds = runner.memory_requirements()
        if draft_runner:
            lower_bounds = lower_bounds + draft_runner.memory_requirements()
        size_pool_for_ranks(options, lower_bounds, model_config.max_positions)

        engine_config, runner, requirements = fetch_weights(engine_config, runner)
        draft_requirements: list[MemoryRequirement] = []
        if draft_runner:
            draft_runner, draft_requirements = _fetch_draft_weights(draft_runner)

        all_requirements = requirements + draft_requirements
        if image_encoder:
            all_requirements.append(image_encoder.fetch_weights())
        pool_size = size_pool_for_ranks(options, all_requirements, model_config.max_positions)
        _log_memory_plan(options, all_requirements, pool_size, model_config.max_positions)
        with progress_bar("Loading weights") as advance:
            backend = runner.load(pool_size.pages_by_group, advance)
        speculator = create_speculator(engine_config, backend, draft_runner, pool_size.pages_by_group)
        if image_encoder:
            image_encoder.load()
        kv_codec = None
        if options.role != "mixed":
            kv_codec = KVCodec(engine_config, backend, runner.weights_digest(), draft_runner)
    except BaseException:
        runner.close()
        raise

    if engine_config.config is not config:  # the head has been untied
        program = engine_config.program(engine_config.plan())
    # A GPU needs large steps to be efficient, and a step size that the user has chosen applies to every step.
    shortens_mixed_steps = options.max_num_batched_tokens is None and requirements[0].on_host
    scheduler_class = EncoderScheduler if model_config.is_encoder else Scheduler
    scheduler = scheduler_class(
        options.budget,
        layout,
        pool_size.pages_by_group,
        prefix_caching=options.enable_prefix_caching,
        extra_hash_tokens=int(model_config.has_mtp),
        cost_doubling_position=cost_doubling_position(program),
        prompt_tokens_beside_decodes=efficient_prompt_tokens_on_cpu(program) if shortens_mixed_steps else None,
    )
    # A config may name an end token outside the vocabulary, which can never be sampled.
    valid_eos_ids = frozenset(token for token in eos_token_ids if 0 <= token < model_config.vocab_size)
    seed_generator = random.Random(None if options.seed is None else int(options.seed))
    input_processor = InputProcessor(
        tokenizer,
        chat_template,
        model_config.vocab_size,
        pool_size.max_model_len,
        valid_eos_ids,
        default_params,
        seed_generator,
        allows_priority=options.scheduling_policy == "priority",
        pooling=model_config.pooling,
        images=ImagePrompts.create(engine_config.image_config(), options),
    )
    weight_bytes = sum(requirement.weight_bytes for requirement in requirements)
    return _core_class(model_config, backend)(
        engine_config, program, backend, weight_bytes, scheduler, input_processor, speculator, kv_codec, image_encoder
    )


def _core_class(model: ModelConfig, backend: Backend) -> type[EngineCore]:
    if model.pooling:
        return PoolingEngineCore
    return AsyncSchedulingEngineCore if is_async(backend) else EngineCore


def _fetch_draft_weights(draft_runner: ModelRunner) -> tuple[ModelRunner, list[MemoryRequirement]]:
    """Returns the draft model's runner, which is a new one if its head had to be untied, and its requirements."""
    requirements = draft_runner.fetch_weights()
    if draft_runner.stored_head_differs():
        draft_runner.close()
        draft_runner = ModelRunner(draft_runner.engine_config.untied(), Placement())
        requirements = draft_runner.fetch_weights()
    return draft_runner, requirements


def _log_memory_plan(
    options: EngineArgs, requirements: list[MemoryRequirement], pool_size: PoolSize, max_positions: int
) -> None:
    logger = logging.getLogger("engine")
    weight_bytes = sum(requirement.weight_bytes for requirement in requirements)
    kv_bytes = sum(pool_bytes(requirement.layout, pool_size.pages_by_group) for requirement in requirements)
    logger.info(
        "Loading %s of weights, with a KV pool of %s for %d tokens",
        format_bytes(weight_bytes),
        format_bytes(kv_bytes),
        pool_size.pages * options.block_size,
    )
    if pool_size.max_model_len < (options.max_model_len or max_positions):
        logger.warning(
            "The KV pool holds %d tokens, so max_model_len is reduced to that from the model's %d. "
            "Give the pool more memory, or set max_model_len.",
            pool_size.max_model_len,
            max_positions,
        )


def _load_tokenizer(checkpoint: Checkpoint) -> tuple[Tokenizer, ChatTemplate, int | None]:
    """Returns the tokenizer, the chat template, and the id of the tokenizer's EOS token if it has one."""
    definition = checkpoint.text("tokenizer.json")
    if definition is None:
        checkpoint.forget_missing_files()
        raise EngineError(
            f"{checkpoint.name} has no tokenizer.json; save one with transformers' `save_pretrained`, "
            "or set skip_tokenizer_init and give token ids"
        )
    config = checkpoint.config("tokenizer_config.json")
    tokenizer = load_tokenizer(with_bert_settings(definition, config))
    if "eos_token" not in config:  # older checkpoints keep their special tokens in a separate file
        special_tokens_map = checkpoint.config("special_tokens_map.json")
        config = JsonConfig({**config.values, **special_tokens_map.values}, config.source)
    eos_token_id = tokenizer.token_id(special_tokens(config).get("eos_token", ""))
    # An older checkpoint that takes images has the template for them in a JSON file of its own.
    source = checkpoint.text("chat_template.jinja") or checkpoint.config("chat_template.json").text("chat_template", "")
    return tokenizer, ChatTemplate(config, source), eos_token_id


def _eos_token_ids(config: JsonConfig) -> set[int]:
    """Reads `eos_token_id`, which may be absent, one id or a list of ids."""
    value = config.values.get("eos_token_id")
    token_ids = value if isinstance(value, list) else [value]
    return {check_integer(config.name("eos_token_id"), token, -1) for token in token_ids if token is not None}


def _sampling_defaults_file(options: EngineArgs, of_checkpoint: JsonConfig) -> JsonConfig | None:
    """Returns the generation_config.json that the option `generation_config` chooses, if it chooses one."""
    if options.generation_config == "auto":
        return of_checkpoint
    if options.generation_config == "vllm":
        return None
    folder = Path(options.generation_config).absolute()
    if not os.path.isfile(folder / "generation_config.json"):  # noqa: PTH113 - Path.is_file raises for a very long name
        raise EngineError(
            f"generation_config is {options.generation_config!r}; expected 'auto', 'vllm', "
            "or a folder that has a generation_config.json"
        )
    return Checkpoint(folder).config("generation_config.json")
